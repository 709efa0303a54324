// Every form of the linear recurrence. The backward pass recomputes the states span by span.
#include "product.h"
#include "scan.h"

namespace nestling::linear {
namespace {

constexpr size_t kSpan = 16;  // Tokens whose states the backward pass holds at once

Mat row_vector(float* data, int size) { return {data, 1, size}; }

// out = Diag(keep) in + x y^T, and in the same pass reading = reader^T out. Strips of y stay in registers.
template <bool Decays, bool Reads, int Vectors = kRegisters / 4>
void sweep(Mat out, const float* keep, Mat in, const float* x, const float* y, const float* reader, float* reading,
           int col = 0) {
  const Index width = out.cols;
  for (; col + Vectors * kLanes <= width; col += Vectors * kLanes) {
    Vec strip[Vectors], totals[Vectors];
    NESTLING_UNROLL
    for (int j = 0; j < Vectors; ++j) strip[j] = load(y + col + j * kLanes), totals[j] = 0.f;
    const float* from = in.data + col;
    float* to = out.data + col;
    for (int i = 0, rows = out.rows; i < rows; ++i, from += width, to += width) {
      const Vec factor = x[i], kept = Decays ? keep[i] : 1.f, weight = Reads ? reader[i] : 0.f;
      NESTLING_UNROLL
      for (int j = 0; j < Vectors; ++j) {
        const Vec old = load(from + j * kLanes), value = fma(factor, strip[j], Decays ? kept * old : old);
        store(to + j * kLanes, value);
        if (Reads) totals[j] = fma(weight, value, totals[j]);
      }
    }
    NESTLING_UNROLL
    for (int j = 0; j < (Reads ? Vectors : 0); ++j) store(reading + col + j * kLanes, totals[j]);
  }
  if constexpr (Vectors > 1) {
    if (col < width) sweep<Decays, Reads, Vectors / 2>(out, keep, in, x, y, reader, reading, col);
  }
}

template <bool Decays>
void add_outer(Mat out, const float* keep, Mat in, const float* x, const float* y, const float* reader = nullptr,
               float* reading = nullptr) {
  reader ? sweep<Decays, true>(out, keep, in, x, y, reader, reading)
         : sweep<Decays, false>(out, keep, in, x, y, {}, {});
}

// One token's write, with what its backward pass needs.
struct Step {
  Index token;
  Mat before, after;
  float *alpha, *k, *a, *b;
  float* recalled;  // a^T S
  float* value;     // What is written at k. It includes `recalled` unless that has its own b.

  // Reads into the whole batch's `out`, if that is given.
  Step(const Problem& p, Scratch& scratch, Index row, Index t, Index head, Mat state, Mat next, float* out = nullptr)
      : token(p.token(row, t, head)), before(p.resets(row, t) ? scratch.zeros_like(state) : state), after(next) {
    const int keys = p.key_dim, values = p.value_dim;
    const float* g = p.in.g + token * p.decay_dim;
    alpha = scratch.take(keys);
    if (p.decay_dim == 1) {
      fill(alpha, keys, [kept = Vec(std::exp(*g))](Index) { return kept; });
    } else {
      fill(alpha, keys, [=](Index j) { return exp(load(g + j)); });
    }
    k = p.in.k + token * keys, a = offset(p.in.a, token * keys), b = offset(p.in.b, token * keys);
    const float beta = p.in.beta ? p.in.beta[token] : 1.f;
    if (p.in.beta) {
      a = scratch.take(keys);
      fill(a, keys, [&](Index j) { return load(alpha + j) * load(k + j) * -beta; });
    }
    recalled = scratch.take(values), value = scratch.take(values);
    scale(value, beta, p.in.v + token * values, values);
    if (a) multiply(row_vector(recalled, values), row_vector(a, keys), before);
    if (a && !b) add(value, recalled, values);
    float *q = p.in.q + token * p.query_dim(), *reading = offset(out, token * p.out_dim());
    const float* reader = out && !p.transposed ? q : nullptr;
    add_outer<true>(after, alpha, before, k, value, b ? nullptr : reader, reading);
    if (b) add_outer<false>(after, nullptr, after, b, recalled, reader, reading);
    if (out && p.transposed) multiply_nt(scratch, row_vector(reading, keys), row_vector(q, values), after);
  }

  // Turns d_state from the gradient of `after`, without this token's read, into that of `before`.
  void backward(const Problem& p, const Arrays& d, Scratch& scratch, float* d_out, Mat d_state) const {
    const int keys = p.key_dim, values = p.value_dim;
    const Mat d_q = row_vector(d.q + token * p.query_dim(), p.query_dim()), d_reading = row_vector(d_out, p.out_dim());
    const Mat d_k = row_vector(d.k + token * keys, keys), d_value = row_vector(d.v + token * values, values);
    const float* q = p.in.q + token * p.query_dim();
    p.transposed ? multiply(d_q, d_reading, after) : multiply_nt(scratch, d_q, d_reading, after);
    add_outer<false>(d_state, nullptr, d_state, p.transposed ? d_out : q, p.transposed ? q : d_out, k, d_value.data);
    multiply_nt(scratch, d_k, row_vector(value, values), d_state);
    Mat d_recalled = d_value;
    if (b) {
      d_recalled = scratch.take(1, values);
      multiply(d_recalled, row_vector(b, keys), d_state);
      multiply_nt(scratch, row_vector(d.b + token * keys, keys), row_vector(recalled, values), d_state);
    }
    float* d_alpha = scratch.take(keys);
    row_dots(d_alpha, d_state, before);
    float* d_a = d.a ? d.a + token * keys : scratch.take(keys);
    if (a) {
      multiply_nt(scratch, row_vector(d_a, keys), d_recalled, before);
      add_outer<true>(d_state, alpha, d_state, a, d_recalled.data);
    } else {
      scale_rows(d_state, alpha, d_state);
    }
    if (p.in.beta) {  // a = -beta alpha k, and the value holds beta v
      const float beta = p.in.beta[token];
      fill(d_alpha, keys, [&](Index j) { return fma(load(d_a + j) * load(k + j), -beta, load(d_alpha + j)); });
      fill(d_a, keys, [&](Index j) { return load(d_a + j) * load(alpha + j); });
      d.beta[token] = dot(d_value.data, p.in.v + token * values, values) - dot(d_a, k, keys);
      add_scaled(d_k.data, -beta, d_a, keys);
      scale(d_value.data, beta, d_value.data, values);
    }
    if (p.decay_dim == 1) {
      d.g[token] = dot(d_alpha, alpha, keys);
    } else {
      fill(d.g + token * keys, keys, [&](Index j) { return load(d_alpha + j) * load(alpha + j); });
    }
  }
};

// The state at the start of each span.
std::vector<Mat> span_starts(const Head& h) {
  const auto& [p, scratch, row, head, times] = h;
  std::vector<Mat> starts{p.state(p.in.state, row, head)};
  for (size_t end = kSpan; end < times.size(); end += kSpan) {
    Mat state = starts.back();
    starts.push_back(scratch.like(state));
    for (size_t i = end - kSpan; i < end; ++i) {
      Scratch::Scope scope(scratch);
      p.prefetch(p.in, nullptr, row, times[i] + kLookAhead, head);
      state = Step(p, scratch, row, times[i], head, state, starts.back()).after;
    }
  }
  return starts;
}

}  // namespace

void forward_general(const Head& h, float* out, Mat final) {
  const auto& [p, scratch, row, head, times] = h;
  Mat state = p.state(p.in.state, row, head);
  for (Index t : times) {
    Scratch::Scope scope(scratch);
    p.prefetch(p.in, out, row, t + kLookAhead, head);
    state = Step(p, scratch, row, t, head, state, final, out).after;
  }
}

void backward_general(const Head& h, const Arrays& d, float* d_out, Mat d_state) {
  const auto& [p, scratch, row, head, times] = h;
  float* no_gradient = scratch.zeros(p.out_dim());
  const std::vector<Mat> starts = span_starts(h);
  std::vector<Step> steps;
  for (size_t span = starts.size(); span-- > 0;) {
    Scratch::Scope scope(scratch);
    const size_t first = span * kSpan, end = std::min(first + kSpan, times.size());
    for (size_t i = first; i < end; ++i) {
      const Mat state = i == first ? starts[span] : steps.back().after;
      steps.emplace_back(p, scratch, row, times[i], head, state, scratch.like(state));
    }
    for (size_t i = end; i-- > first; steps.pop_back()) {
      Scratch::Scope step_scope(scratch);
      const Step& step = steps.back();
      p.prefetch(p.in, d_out, row, times[i] - Index(kSpan), head);
      p.prefetch(d, d_out, row, times[i] - kLookAhead, head);
      step.backward(p, d, scratch, d_out ? d_out + step.token * p.out_dim() : no_gradient, d_state);
      if (p.resets(row, times[i])) std::fill_n(d_state.data, d_state.size(), 0.f);
    }
  }
}

}  // namespace nestling::linear
