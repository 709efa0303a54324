// The short causal convolution, SiLU and the optional unit norm, in one pass over the tokens.
#include "call.h"

namespace nestling {
namespace {

struct Problem : Sequences {
  int dim;
  Index taps, width, groups;
  bool normalise;
  float *x, *weight, *bias, *state;

  explicit Problem(const Call& call)
      : Sequences(call, "x"),
        dim(call.features("x", 3)),
        taps(call.size("weight", 0)),
        width(heads * dim),
        groups(std::min<Index>(heads, batch % call.threads ? call.threads : 1)),  // Whole rows stream best.
        normalise(call.option("normalise") != 0),
        x(call.floats("x", x_shape())),
        weight(call.floats("weight", {taps, heads, dim})),
        bias(call.optional_floats("bias", {heads, dim})),
        state(call.floats("state", state_shape())) {}

  Shape x_shape() const { return {batch, length, heads, dim}; }
  Shape state_shape() const { return {batch, taps - 1, heads, dim}; }
  double operations() const { return 40.0 * batch * length * width; }
};

// A task's share: some heads of one row.
struct Part {
  const Problem& p;
  Index row, first, size;

  Part(const Problem& problem, Index task) : p(problem), row(task / p.groups) {
    const Index group = task % p.groups;
    first = p.heads * group / p.groups * p.dim, size = p.heads * (group + 1) / p.groups * p.dim - first;
  }

  float* token(float* array, Index t) const { return offset(array, (row * p.length + t) * p.width + first); }
  float* past(float* array, Index tap) const { return offset(array, (row * (p.taps - 1) + tap) * p.width + first); }
  float* tap(float* array, Index tap) const { return array + tap * p.width + first; }
};

// Where the inputs under the filter are, oldest first; or their gradients. `blank` stands for those before a reset.
struct Window {
  std::vector<float*> rows;
  float* blank;

  Window(const Part& part, Scratch& scratch, float* state) : rows(part.p.taps), blank(scratch.zeros(part.size)) {
    for (Index tap = 1; tap < part.p.taps; ++tap) rows[tap] = part.past(state, tap - 1);
  }

  void push(float* row, bool resets) {
    for (size_t tap = 1; tap < rows.size(); ++tap) rows[tap - 1] = resets ? blank : rows[tap];
    rows.back() = row;
  }
};

// a = SiLU(the convolution) and s, its sigmoid.
void activate(const Part& part, const Window& window, float* a, float* s) {
  const Index size = part.size;
  for (Index tap = 0; tap < part.p.taps; ++tap) {
    const float *x = window.rows[tap], *w = part.tap(part.p.weight, tap);
    const float* sum = tap ? a : offset(part.p.bias, part.first);
    fill(a, size, [=](Index j) { return fma(load(x + j), load(w + j), sum ? load(sum + j) : Vec(0.f)); });
  }
  fill(a, size, [=](Index j) {
    const Vec value = load(a + j), gate = sigmoid(value);
    store(s + j, gate);
    return value * gate;
  });
}

}  // namespace

void conv(const Call& call) {
  const Problem p(call);
  float *out = call.floats("out", p.x_shape()), *new_state = call.floats("new_state", p.state_shape());
  call.parallel(p.batch * p.groups, p.operations(), [&](Index task, Scratch& scratch) {
    const Part part(p, task);
    Window window(part, scratch, p.state);
    float* s = scratch.take(part.size);
    for (Index t = 0; t < p.length; ++t) {
      float* y = part.token(out, t);
      if (!p.is_real(part.row, t)) {
        std::fill_n(y, part.size, 0.f);
        continue;
      }
      window.push(part.token(p.x, t), p.resets(part.row, t));
      activate(part, window, y, s);
      for (Index j = 0; p.normalise && j < part.size; j += p.dim) scale(y + j, unit_factor(y + j, p.dim), y + j, p.dim);
    }
    for (Index tap = 1; tap < p.taps; ++tap) copy(part.past(new_state, tap - 1), window.rows[tap], part.size);
  });
}

void conv_backward(const Call& call) {
  const Problem p(call);
  float *d_out = call.optional_floats("d_out", p.x_shape()), *d_x = call.floats("d_x", p.x_shape());
  float* d_new_state = call.optional_floats("d_new_state", p.state_shape());
  float* d_state = call.floats("d_state", p.state_shape());
  float* d_weights = call.floats("d_weight", {p.batch, p.taps, p.heads, p.dim});
  float* d_biases = p.bias ? call.floats("d_bias", {p.batch, p.heads, p.dim}) : nullptr;
  call.parallel(p.batch * p.groups, 2 * p.operations(), [&](Index task, Scratch& scratch) {
    const Part part(p, task);
    const Index size = part.size;
    Window window(part, scratch, p.state), d_window(part, scratch, d_state);
    float *a = scratch.take(size), *s = scratch.take(size), *d = scratch.take(size);
    float *d_weight = scratch.zeros(p.taps * size), *d_bias = scratch.zeros(size);
    for (Index tap = 1; tap < p.taps; ++tap) std::fill_n(d_window.rows[tap], size, 0.f);
    for (Index t = 0; t < p.length; ++t) {
      std::fill_n(part.token(d_x, t), size, 0.f);
      if (!p.is_real(part.row, t)) continue;
      window.push(part.token(p.x, t), p.resets(part.row, t));
      d_window.push(part.token(d_x, t), p.resets(part.row, t));
      if (!d_out) continue;
      activate(part, window, a, s);
      const float* d_y = part.token(d_out, t);
      for (Index j = 0; p.normalise && j < size; j += p.dim) {
        unit_backward(d + j, d_y + j, a + j, unit_factor(a + j, p.dim), p.dim);
      }
      const float* d_a = p.normalise ? d : d_y;
      fill(d, size, [=](Index j) { return load(d_a + j) * silu_slope(load(a + j), load(s + j)); });
      if (d_biases) add(d_bias, d, size);
      for (Index tap = 0; tap < p.taps; ++tap) {
        add_elementwise(d_window.rows[tap], d, part.tap(p.weight, tap), size);
        add_elementwise(d_weight + tap * size, d, window.rows[tap], size);
      }
    }
    if (d_biases) copy(d_biases + part.row * p.width + part.first, d_bias, size);
    for (Index tap = 0; tap < p.taps; ++tap) {
      copy(part.tap(d_weights + part.row * p.taps * p.width, tap), d_weight + tap * size, size);
      if (tap && d_new_state) add(d_window.rows[tap], part.past(d_new_state, tap - 1), size);
    }
  });
}

}  // namespace nestling
