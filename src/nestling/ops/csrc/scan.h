// The linear recurrence S = Diag(alpha) S + b (a^T S) + k v^T: its arguments, and the two ways to run one head.
// Both go token by token with the head's state in the L1 cache, and neither keeps states for the backward pass.
#pragma once

#include "call.h"

namespace nestling::linear {

constexpr Index kLookAhead = 3;  // Tokens between fetching and using

// The inputs, or their gradients.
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

  bool is_fused() const { return decay_dim == 1 && !in.b && !transposed; }
  int query_dim() const { return transposed ? value_dim : key_dim; }
  int out_dim() const { return transposed ? key_dim : value_dim; }
  Shape per_token(Index width) const { return {batch, length, heads, width}; }
  Shape state_shape() const { return {batch, heads, key_dim, value_dim}; }
  Index state_at(Index row, Index head) const { return (row * heads + head) * key_dim * value_dim; }
  Mat state(float* states, Index row, Index head) const { return {states + state_at(row, head), key_dim, value_dim}; }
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

  // A head's tokens lie too far apart for the hardware to see the pattern. Fetches the read's arrays only with `out`.
  void prefetch(const Arrays& arrays, const float* written, const float* out, Index row, Index t, Index head) const {
    if (t < 0 || t >= length) return;
    auto fetch = [at = token(row, t, head)](const float* array, int width) {
      if (array) prefetch_row(array + at * width, width);
    };
    fetch(arrays.k, key_dim), fetch(arrays.a, key_dim), fetch(arrays.b, key_dim), fetch(arrays.v, value_dim);
    fetch(arrays.g, decay_dim), fetch(arrays.beta, 1), fetch(written, value_dim);
    if (out) fetch(arrays.q, query_dim()), fetch(out, out_dim());
  }

  std::vector<Index> real_times(Index row) const {
    std::vector<Index> times;
    for (Index t = 0; t < length; ++t) {
      if (is_real(row, t)) times.push_back(t);
    }
    return times;
  }
};

// One head of one row. `times` are its real tokens, of which there is at least one.
struct Head {
  const Problem& p;
  Scratch& scratch;
  Index row, head;
  std::vector<Index> times;
};

// `d_state` goes from the final state's gradient to the initial one's. `written` [B,T,H,V] passes from each forward
// function to its backward one.
void forward_general(const Head& h, float* out, Mat final, float* written);
void backward_general(const Head& h, const Arrays& d, float* d_out, Mat d_state, float* written);

// For one decay a token, b = k and the usual read.
void forward_fused(const Head& h, float* out, Mat final, float* written);
void backward_fused(const Head& h, const Arrays& d, const float* d_out, Mat d_state, const float* written);

}  // namespace nestling::linear
