// The linear recurrence S = Diag(alpha) S + b (a^T S) + k v^T, token by token, with a head's state in the L1 cache.
// The backward pass recomputes states span by span. That is exact at any decay, and nothing is kept between passes.
#include "call.h"
#include "product.h"

namespace nestling {
namespace {

constexpr int kSpan = 16;

// The inputs, or with the prefix "d_" their gradients.
struct Arrays {
  float *q, *k, *v, *g, *a, *b, *beta, *state;
};

struct Problem : Sequences {
  int key_dim, value_dim, decay_dim;
  bool transposed;
  Arrays in;

  explicit Problem(const Call& call)
      : Sequences(call, "k"),
        key_dim(call.features("k", 3)),
        value_dim(call.features("v", 3)),
        decay_dim(call.size("g", 3) == 1 ? 1 : key_dim),
        transposed(call.option("transposed") != 0),
        in(arrays(call, "")) {}

  int query_dim() const { return transposed ? value_dim : key_dim; }
  int out_dim() const { return transposed ? key_dim : value_dim; }
  Shape per_token(Index width) const { return {batch, length, heads, width}; }
  Shape state_shape() const { return {batch, heads, key_dim, value_dim}; }
  Index state_at(Index row, Index head) const { return (row * heads + head) * key_dim * value_dim; }
  double operations() const { return 8.0 * batch * length * heads * key_dim * value_dim; }

  Arrays arrays(const Call& call, const std::string& prefix) const {
    auto given = [&](const char* name, const Shape& shape) {
      return call.has(name) ? call.floats(prefix + name, shape) : nullptr;
    };
    if ((call.has("b") && !call.has("a")) || (call.has("a") && call.has("beta"))) {
      throw std::invalid_argument("b needs a, and beta replaces both");
    }
    return {call.floats(prefix + "q", per_token(query_dim())),
            call.floats(prefix + "k", per_token(key_dim)),
            call.floats(prefix + "v", per_token(value_dim)),
            call.floats(prefix + "g", per_token(decay_dim)),
            given("a", per_token(key_dim)),
            given("b", per_token(key_dim)),
            given("beta", {batch, length, heads}),
            call.floats(prefix + "state", state_shape())};
  }

  std::vector<Index> real_times(Index row) const {
    std::vector<Index> times;
    for (Index t = 0; t < length; ++t) {
      if (is_real(row, t)) times.push_back(t);
    }
    return times;
  }
};

Mat row_vector(float* data, int size) { return {data, 1, size}; }

// out = Diag(keep) in + x y^T; a null `keep` means ones. Strips of y stay in registers.
template <int Vectors = 8>
void add_outer(Mat out, const float* keep, Mat in, const float* x, const float* y, int col = 0) {
  for (; col + Vectors * kLanes <= out.cols; col += Vectors * kLanes) {
    Vec strip[Vectors];
    NESTLING_UNROLL
    for (int j = 0; j < Vectors; ++j) strip[j] = load(y + col + j * kLanes);
    for (int i = 0; i < out.rows; ++i) {
      const Vec factor = x[i], kept = keep ? keep[i] : 1.f;
      NESTLING_UNROLL
      for (int j = 0; j < Vectors; ++j) {
        store(out[i] + col + j * kLanes, fma(factor, strip[j], kept * load(in[i] + col + j * kLanes)));
      }
    }
  }
  if constexpr (Vectors > 1) add_outer<Vectors / 2>(out, keep, in, x, y, col);
}

// One token's write, with what its backward pass needs.
struct Step {
  Index token;
  Mat before, after;
  float *alpha, *k, *a, *b;
  float* recalled;  // a^T S
  float* value;     // What is written at k. It includes `recalled` unless that has its own b.

  Step(const Problem& p, Scratch& scratch, Index row, Index t, Index head, Mat state, Mat next)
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
    add_outer(after, alpha, before, k, value);
    if (b) add_outer(after, nullptr, after, b, recalled);
  }

  // The backward pass of the read, adding to d_state.
  void read_backward(const Problem& p, const Arrays& d, Scratch& scratch, float* d_out, Mat d_state) const {
    Mat d_q = row_vector(d.q + token * p.query_dim(), p.query_dim());
    const float* q = p.in.q + token * p.query_dim();
    if (p.transposed) {
      multiply(d_q, row_vector(d_out, p.key_dim), after);
      add_outer(d_state, nullptr, d_state, d_out, q);
    } else {
      multiply_nt(scratch, d_q, row_vector(d_out, p.value_dim), after);
      add_outer(d_state, nullptr, d_state, q, d_out);
    }
  }

  // Turns d_state from the gradient of `after` into that of `before`.
  void backward(const Problem& p, const Arrays& d, Scratch& scratch, Mat d_state) const {
    const int keys = p.key_dim, values = p.value_dim;
    Mat d_k = row_vector(d.k + token * keys, keys), d_value = row_vector(d.v + token * values, values);
    multiply(d_value, row_vector(k, keys), d_state);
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
      add_outer(d_state, alpha, d_state, a, d_recalled.data);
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

void forward_head(const Problem& p, Scratch& scratch, Index row, Index head, float* out, float* final) {
  Mat state{p.in.state + p.state_at(row, head), p.key_dim, p.value_dim};
  const Mat running{final + p.state_at(row, head), p.key_dim, p.value_dim};
  for (Index t : p.real_times(row)) {
    Scratch::Scope scope(scratch);
    const Step step(p, scratch, row, t, head, state, running);
    state = running;
    Mat q = row_vector(p.in.q + step.token * p.query_dim(), p.query_dim());
    Mat reading = row_vector(out + step.token * p.out_dim(), p.out_dim());
    p.transposed ? multiply_nt(scratch, reading, q, state) : multiply(reading, q, state);
  }
  if (state.data != running.data) copy(running.data, state.data, state.size());
  p.clear_padding(out, p.out_dim(), row, head);
}

// The state at the start of each span.
std::vector<Mat> span_starts(const Problem& p, Scratch& scratch, Index row, Index head, const std::vector<Index>& times) {
  std::vector<Mat> starts{{p.in.state + p.state_at(row, head), p.key_dim, p.value_dim}};
  for (size_t end = kSpan; end < times.size(); end += kSpan) {
    Mat state = starts.back();
    starts.push_back(scratch.like(state));
    for (size_t i = end - kSpan; i < end; ++i) {
      Scratch::Scope scope(scratch);
      state = Step(p, scratch, row, times[i], head, state, starts.back()).after;
    }
  }
  return starts;
}

void backward_head(const Problem& p, const Arrays& d, Scratch& scratch, Index row, Index head, float* d_out,
                   float* d_final) {
  const Mat d_state{d.state + p.state_at(row, head), p.key_dim, p.value_dim};
  copy_or_zero(d_state.data, offset(d_final, p.state_at(row, head)), d_state.size());
  float* no_gradient = scratch.zeros(p.out_dim());
  const std::vector<Index> times = p.real_times(row);
  const std::vector<Mat> starts = span_starts(p, scratch, row, head, times);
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
      step.read_backward(p, d, scratch, d_out ? d_out + step.token * p.out_dim() : no_gradient, d_state);
      step.backward(p, d, scratch, d_state);
      if (p.resets(row, times[i])) std::fill_n(d_state.data, d_state.size(), 0.f);
    }
  }
  for (float* array : {d.k, d.a, d.b}) p.clear_padding(array, p.key_dim, row, head);
  p.clear_padding(d.q, p.query_dim(), row, head);
  p.clear_padding(d.v, p.value_dim, row, head);
  p.clear_padding(d.g, p.decay_dim, row, head);
  p.clear_padding(d.beta, 1, row, head);
}

}  // namespace

void scan(const Call& call) {
  const Problem p(call);
  float *out = call.floats("out", p.per_token(p.out_dim())), *final = call.floats("final", p.state_shape());
  call.parallel(p.batch * p.heads, p.operations(), [&](Index task, Scratch& scratch) {
    forward_head(p, scratch, task % p.batch, task / p.batch, out, final);
  });
}

void scan_backward(const Call& call) {
  const Problem p(call);
  const Arrays d = p.arrays(call, "d_");
  float* d_out = call.optional_floats("d_out", p.per_token(p.out_dim()));
  float* d_final = call.optional_floats("d_final", p.state_shape());
  call.parallel(p.batch * p.heads, 4 * p.operations(), [&](Index task, Scratch& scratch) {
    backward_head(p, d, scratch, task % p.batch, task / p.batch, d_out, d_final);
  });
}

}  // namespace nestling
