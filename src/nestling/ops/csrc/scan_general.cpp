// Every form of the linear recurrence. The backward pass recomputes the states span by span from the saved writes.
// It holds them transposed, so that all sums but one run down the columns.
#include "product.h"
#include "scan.h"

namespace nestling::linear {
namespace {

constexpr size_t kLeastSpan = 8;  // Tokens whose states the backward pass holds at once

Mat row_vector(float* data, int size) { return {data, 1, size}; }

// state = Diag(keep) state + x y^T, and in the same pass reading = reader^T state.
template <bool Decays, bool Reads, int Vectors = kRegisters / 4>
void sweep(Mat state, const float* keep, const float* x, const float* y, const float* reader, float* reading,
           int col = 0) {
  const Index width = state.cols;
  for (; col + Vectors * kLanes <= width; col += Vectors * kLanes) {
    Vec strip[Vectors], totals[Vectors];
    NESTLING_UNROLL
    for (int j = 0; j < Vectors; ++j) strip[j] = load(y + col + j * kLanes), totals[j] = 0.f;
    float* row = state.data + col;
    NESTLING_UNROLL_4
    for (int i = 0, rows = state.rows & -4; i < rows; ++i, row += width) {
      const Vec factor = x[i], kept = Decays ? keep[i] : 1.f, weight = Reads ? reader[i] : 0.f;
      NESTLING_UNROLL
      for (int j = 0; j < Vectors; ++j) {
        const Vec old = load(row + j * kLanes), value = fma(factor, strip[j], Decays ? kept * old : old);
        store(row + j * kLanes, value);
        if (Reads) totals[j] = fma(weight, value, totals[j]);
      }
    }
    NESTLING_UNROLL
    for (int j = 0; j < (Reads ? Vectors : 0); ++j) store(reading + col + j * kLanes, totals[j]);
  }
  if constexpr (Vectors > 1) {
    if (col < width) sweep<Decays, Reads, Vectors / 2>(state, keep, x, y, reader, reading, col);
  }
}

template <bool Decays>
void add_outer(Mat state, const float* keep, const float* x, const float* y, const float* reader = nullptr,
               float* reading = nullptr) {
  reader ? sweep<Decays, true>(state, keep, x, y, reader, reading) : sweep<Decays, false>(state, keep, x, y, {}, {});
}

// One token's inputs, with beta folded into a.
struct Token {
  Index at;
  bool resets;
  float beta, *alpha, *q, *k, *a, *b;
  float* written;  // The value written at k, which includes a^T S; or, for a rule with its own b, a^T S alone

  Token(const Head& h, size_t i, float* all_written)
      : at(h.p.token(h.row, h.times[i], h.head)), resets(h.p.resets(h.row, h.times[i])) {
    const Arrays& in = h.p.in;
    const int keys = h.p.key_dim;
    const float* g = in.g + at * h.p.decay_dim;
    alpha = h.scratch.take(keys);
    if (h.p.decay_dim == 1) {
      fill(alpha, keys, [kept = Vec(std::exp(*g))](Index) { return kept; });
    } else {
      fill(alpha, keys, [=](Index j) { return exp(load(g + j)); });
    }
    q = in.q + at * h.p.query_dim(), k = in.k + at * keys, a = offset(in.a, at * keys), b = offset(in.b, at * keys);
    beta = in.beta ? in.beta[at] : 1.f, written = all_written + at * h.p.value_dim;
    if (in.beta) {
      a = h.scratch.take(keys);
      fill(a, keys, [&](Index j) { return load(alpha + j) * load(k + j) * -beta; });
    }
  }

  float* value(const Problem& p) const { return b ? p.in.v + at * p.value_dim : written; }
};

// A token with the transposed states [V,K] around it.
struct Step : Token {
  Mat before, after;

  Step(const Head& h, size_t i, float* all_written, Mat state, Mat next)
      : Token(h, i, all_written), before(resets ? h.scratch.zeros_like(state) : state), after(next) {
    write(value(h.p));
    if (b) add_outer<false>(after, nullptr, written, b);
  }

  // Turns G from the gradient of `after`, without this token's read, into that of `before`.
  void backward(const Problem& p, const Arrays& d, Scratch& scratch, float* d_out, Mat G) const {
    const int keys = p.key_dim, values = p.value_dim;
    float *d_q = d.q + at * p.query_dim(), *d_k = d.k + at * keys, *d_value = d.v + at * values, *d_recalled = d_value;
    if (p.transposed) multiply_nt(scratch, row_vector(d_q, values), row_vector(d_out, keys), after);
    add_outer<false>(G, nullptr, p.transposed ? q : d_out, p.transposed ? d_out : q);
    multiply_nt(scratch, row_vector(d_value, values), row_vector(k, keys), G);
    if (b) {
      d_recalled = scratch.take(values);
      multiply_nt(scratch, row_vector(d_recalled, values), row_vector(b, keys), G);
      multiply(row_vector(d.b + at * keys, keys), row_vector(written, values), G);
    }
    float *d_alpha = scratch.take(keys), *d_a = d.a ? d.a + at * keys : scratch.take(keys);
    const Sums sums{p.transposed ? scratch.take(keys) : d_q, d_k, d_alpha, d_a};
    const float* reader = p.transposed ? d_value : d_out;  // A transposed read has no use for that sum.
    a ? unwrite<true>(G, reader, value(p), d_recalled, sums) : unwrite<false>(G, reader, value(p), d_recalled, sums);
    if (p.in.beta) {  // a = -beta alpha k, and the value holds beta v
      fill(d_alpha, keys, [&](Index j) { return fma(load(d_a + j) * load(k + j), -beta, load(d_alpha + j)); });
      fill(d_a, keys, [&](Index j) { return load(d_a + j) * load(alpha + j); });
      d.beta[at] = dot(d_value, p.in.v + at * values, values) - dot(d_a, k, keys);
      add_scaled(d_k, -beta, d_a, keys);
      scale(d_value, beta, d_value, values);
    }
    if (p.decay_dim == 1) {
      d.g[at] = dot(d_alpha, alpha, keys);
    } else {
      fill(d.g + at * keys, keys, [&](Index j) { return load(d_alpha + j) * load(alpha + j); });
    }
  }

 private:
  struct Sums {
    float *d_q, *d_k, *d_alpha, *d_a;
  };

  // after = before Diag(alpha) + w k^T
  template <int Vectors = kRegisters / 4>
  void write(const float* w, int col = 0) const {
    const Index width = after.cols;
    for (; col + Vectors * kLanes <= width; col += Vectors * kLanes) {
      Vec kept[Vectors], key[Vectors];
      NESTLING_UNROLL
      for (int j = 0; j < Vectors; ++j) kept[j] = load(alpha + col + j * kLanes), key[j] = load(k + col + j * kLanes);
      const float* from = before.data + col;
      float* to = after.data + col;
      NESTLING_UNROLL_4
      for (Index i = 0, rows = after.rows & -4; i < rows; ++i) {
        const Vec factor = w[i];
        NESTLING_UNROLL
        for (int j = 0; j < Vectors; ++j) {
          store(to + i * width + j * kLanes, fma(factor, key[j], kept[j] * load(from + i * width + j * kLanes)));
        }
      }
    }
    if constexpr (Vectors > 1) {
      if (col < width) write<Vectors / 2>(w, col);
    }
  }

  // G = G Diag(alpha) + d_recalled a^T, and in the same pass the four sums down the columns.
  template <bool Erases, int Vectors = 2>
  void unwrite(Mat G, const float* d_out, const float* w, const float* d_recalled, Sums sums, int col = 0) const {
    const Index width = G.cols;
    const float *old = before.data, *fresh = after.data, *kept = alpha, *eraser = a;
    for (; col + Vectors * kLanes <= width; col += Vectors * kLanes) {
      Vec d_q[Vectors], d_k[Vectors], d_alpha[Vectors], d_a[Vectors];
      NESTLING_UNROLL
      for (int j = 0; j < Vectors; ++j) d_q[j] = d_k[j] = d_alpha[j] = d_a[j] = 0.f;
      for (Index i = 0, rows = G.rows; i < rows; ++i) {
        const Vec read = d_out[i], value = w[i], recalled = d_recalled[i];
        NESTLING_UNROLL
        for (int j = 0; j < Vectors; ++j) {
          const Index key = col + j * kLanes, cell = i * width + key;
          const Vec gradient = load(G.data + cell), state = load(old + cell), decayed = gradient * load(kept + key);
          d_q[j] = fma(read, load(fresh + cell), d_q[j]), d_k[j] = fma(value, gradient, d_k[j]);
          d_alpha[j] = fma(gradient, state, d_alpha[j]);
          if (Erases) d_a[j] = fma(recalled, state, d_a[j]);
          store(G.data + cell, Erases ? fma(recalled, load(eraser + key), decayed) : decayed);
        }
      }
      NESTLING_UNROLL
      for (int j = 0; j < Vectors; ++j) {
        const Index key = col + j * kLanes;
        store(sums.d_q + key, d_q[j]), store(sums.d_k + key, d_k[j]);
        store(sums.d_alpha + key, d_alpha[j]), store(sums.d_a + key, d_a[j]);
      }
    }
    if constexpr (Vectors > 1) {
      if (col < width) unwrite<Erases, Vectors / 2>(G, d_out, w, d_recalled, sums, col);
    }
  }
};

Mat turned(Scratch& scratch, Mat matrix) {
  const Mat result = scratch.take(matrix.cols, matrix.rows);
  transpose(result, matrix);
  return result;
}

// The transposed state at the start of each span.
std::vector<Mat> span_starts(const Head& h, size_t span, float* written) {
  const auto& [p, scratch, row, head, times] = h;
  std::vector<Mat> starts{turned(scratch, p.state(p.in.state, row, head))};
  for (size_t end = span; end < times.size(); end += span) {
    Mat state = starts.back();
    starts.push_back(scratch.like(state));
    for (size_t i = end - span; i < end; ++i) {
      Scratch::Scope scope(scratch);
      p.prefetch(p.in, written, nullptr, row, times[i] + kLookAhead, head);
      state = Step(h, i, written, state, starts.back()).after;
    }
  }
  return starts;
}

}  // namespace

void forward_general(const Head& h, float* out, Mat final, float* written) {
  const auto& [p, scratch, row, head, times] = h;
  const int keys = p.key_dim, values = p.value_dim;
  copy(final.data, p.state(p.in.state, row, head).data, final.size());
  for (size_t i = 0; i < times.size(); ++i) {
    Scratch::Scope scope(scratch);
    p.prefetch(p.in, written, out, row, times[i] + kLookAhead, head);
    const Token t(h, i, written);
    if (t.resets) std::fill_n(final.data, final.size(), 0.f);
    const Mat v = row_vector(p.in.v + t.at * values, values);
    if (t.a) {
      multiply(row_vector(t.written, values), row_vector(t.a, keys), final, t.b ? Term() : Term(v, t.beta));
    } else {
      copy(t.written, v.data, values);
    }
    float* reading = out + t.at * p.out_dim();
    const float* reader = p.transposed ? nullptr : t.q;
    add_outer<true>(final, t.alpha, t.k, t.value(p), t.b ? nullptr : reader, reading);
    if (t.b) add_outer<false>(final, nullptr, t.b, t.written, reader, reading);
    if (p.transposed) multiply_nt(scratch, row_vector(reading, keys), row_vector(t.q, values), final);
  }
}

void backward_general(const Head& h, const Arrays& d, float* d_out, Mat d_state, float* written) {
  const auto& [p, scratch, row, head, times] = h;
  float* no_gradient = scratch.zeros(p.out_dim());
  const size_t span = std::max(kLeastSpan, size_t(std::sqrt(times.size())));  // The fewest states at once
  const std::vector<Mat> starts = span_starts(h, span, written);
  const Mat G = turned(scratch, d_state);
  std::vector<Step> steps;
  for (size_t which = starts.size(); which-- > 0;) {
    Scratch::Scope scope(scratch);
    const size_t first = which * span, end = std::min(first + span, times.size());
    for (size_t i = first; i < end; ++i) {
      steps.emplace_back(h, i, written, i == first ? starts[which] : steps.back().after, scratch.like(G));
    }
    for (size_t i = end; i-- > first; steps.pop_back()) {
      Scratch::Scope step_scope(scratch);
      const Step& step = steps.back();
      p.prefetch(p.in, written, d_out, row, times[i] - Index(span), head);
      p.prefetch(d, nullptr, d_out, row, times[i] - kLookAhead, head);
      step.backward(p, d, scratch, d_out ? d_out + step.at * p.out_dim() : no_gradient, G);
      if (step.resets) std::fill_n(G.data, G.size(), 0.f);
    }
  }
  transpose(d_state, G);
}

}  // namespace nestling::linear
