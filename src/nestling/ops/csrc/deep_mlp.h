// The residual MLP (89) on a piece's tokens, and the hand-written gradient of its inner loss.
#pragma once

#include "product.h"

namespace nestling {

// One matrix for each of the MLP's layers: [D,F] and [F,D].
struct Weights {
  Mat in, out;

  // From a flat array of both, which may be null.
  static Weights at(float* flat, int dim, int hidden) {
    return {{flat, dim, hidden}, {flat ? flat + Index(dim) * hidden : nullptr, hidden, dim}};
  }
};

// y = x + SiLU(x W_in) W_out, in steps, so that a caller can add to p, y or their gradients in between.
struct Mlp {
  Weights weights;
  Mat x, p, s, a, y;  // s = sigmoid(p), a = p s

  void forward(Scratch& scratch, Mat input, Weights w) {
    first_layer(scratch, input, w);
    activate(scratch);
    second_layer(scratch.like(x));
  }

  void first_layer(Scratch& scratch, Mat input, Weights w) {
    x = input, weights = w, p = scratch.take(x.rows, w.in.cols);
    multiply(p, x, w.in);
  }

  void activate(Scratch& scratch) {
    s = scratch.like(p), a = scratch.like(p);
    const float* from = p.data;
    float *gates = s.data, *activations = a.data;
    const Index n = p.size();
    // Two short loops keep more of these long chains in flight than one would.
    fill(gates, n, [=](Index j) { return exp(Vec(0.f) - load(from + j)); });
    fill(gates, n, [=](Index j) {
      const Vec gate = Vec(1.f) / (load(gates + j) + 1.f);
      store(activations + j, load(from + j) * gate);
      return gate;
    });
  }

  void second_layer(Mat out) { multiply(y = out, a, weights.out, x); }

  // Adds to d_x and d_weights.
  void backward(Scratch& scratch, Mat d_y, Mat d_x, Weights d_weights) const {
    Scratch::Scope scope(scratch);
    const Mat d_hidden = second_layer_backward(scratch, d_y, d_weights);
    times_slope(d_hidden, d_hidden);
    first_layer_backward(scratch, d_y, d_hidden, d_x, d_weights);
  }

  // Returns the gradient of a.
  Mat second_layer_backward(Scratch& scratch, Mat d_y, Weights d_weights) const {
    const Mat d_a = scratch.like(a);
    multiply_nt(scratch, d_a, d_y, weights.out);
    multiply_tn(d_weights.out, a, d_y, d_weights.out);
    return d_a;
  }

  // Multiplies the leading rows by SiLU'(p).
  void times_slope(Mat out, Mat rows) const {
    const float *activations = a.data, *gates = s.data;
    fill(out.data, rows.size(), [=](Index j) {
      return load(rows.data + j) * silu_slope(load(activations + j), load(gates + j));
    });
  }

  void first_layer_backward(Scratch& scratch, Mat d_y, Mat d_p, Mat d_x, Weights d_weights) const {
    add(d_x.data, d_y.data, d_x.size());
    add_multiply_nt(scratch, d_x, d_p, weights.in);
    multiply_tn(d_weights.in, x, d_p, d_weights.in);
  }
};

// Rows x / max(1, |x|), each times a factor.
class Clip {
 public:
  float* squares;  // |x|^2
  float* shrink;   // 1 / max(1, |x|)

  void measure(Scratch& scratch, Mat x) {
    x_ = x, squares = scratch.take(x.rows), shrink = scratch.take(x.rows);
    row_dots(squares, x, x);
    for (int t = 0; t < x.rows; ++t) shrink[t] = 1.f / std::sqrt(std::max(squares[t], 1.f));
  }

  // Null factors mean ones.
  Mat apply(Scratch& scratch, const float* factors) const {
    const Mat x = x_, out = scratch.like(x);
    for (int t = 0; t < x.rows; ++t) scale(out[t], factors ? factors[t] * shrink[t] : shrink[t], x[t], x.cols);
    return out;
  }

  // Turns d into the gradient of x, and returns that of the factors. `d_shrink` is from other uses, or null.
  float* backward(Scratch& scratch, Mat d, const float* factors, const float* d_shrink) const {
    const Mat x = x_;
    float* along = scratch.take(x.rows);
    row_dots(along, d, x);
    for (int t = 0; t < x.rows; ++t) {
      const float m = shrink[t], factor = factors ? factors[t] : 1.f;
      const float d_m = factor * along[t] + (d_shrink ? d_shrink[t] : 0.f), clipped = float(squares[t] >= 1.f);
      combine(d[t], factor * m, d[t], -clipped * m * m * m * d_m, x[t], x.cols);
      along[t] *= m;
    }
    return along;
  }

 private:
  Mat x_;
};

// The gradient of |M(k) - target|^2 / 2 as each layer's input and error, both clipped, the error times the strength.
// The first layer's input is k itself.
class Errors {
 public:
  Mat x_in, z_out, x_out;

  // The MLP's leading rows are its reading of k.
  void forward(Scratch& scratch, const Mlp& mlp, Mat target, const float* strength) {
    const int n = target.rows;
    residual_ = scratch.like(target), propagated_ = scratch.take(n, mlp.a.cols);
    const Mat hidden_error = scratch.like(propagated_);
    combine(residual_.data, 1.f, mlp.y.data, -1.f, target.data, target.size());
    multiply_nt(scratch, propagated_, residual_, mlp.weights.out);
    mlp.times_slope(hidden_error, propagated_);
    activation_clip_.measure(scratch, mlp.a.slice(0, n));
    residual_clip_.measure(scratch, residual_);
    hidden_clip_.measure(scratch, hidden_error);
    out_strength_ = scratch.take(n);
    for (int t = 0; t < n; ++t) out_strength_[t] = strength[t] * activation_clip_.shrink[t];
    x_in = hidden_clip_.apply(scratch, strength);
    z_out = activation_clip_.apply(scratch, nullptr);
    x_out = residual_clip_.apply(scratch, out_strength_);
  }

  float loss(int t) const { return residual_clip_.squares[t] / 2; }

  // In place: d_x_in becomes a gradient of the MLP's p, d_z_out one of its a, and d_x_out that of the residual.
  void backward(Scratch& scratch, const Mlp& mlp, const float* strength, Mat d_x_in, Mat d_z_out, Mat d_x_out,
                float* d_strength, Weights d_weights) const {
    Scratch::Scope scope(scratch);
    const float* d_in_strength = hidden_clip_.backward(scratch, d_x_in, strength, nullptr);
    float* d_out_strength = residual_clip_.backward(scratch, d_x_out, out_strength_, nullptr);
    for (int t = 0; t < residual_.rows; ++t) {
      d_strength[t] += d_in_strength[t] + d_out_strength[t] * activation_clip_.shrink[t];
      d_out_strength[t] *= strength[t];
    }
    activation_clip_.backward(scratch, d_z_out, nullptr, d_out_strength);

    const Mat d_propagated = scratch.like(propagated_);
    mlp.times_slope(d_propagated, d_x_in);
    multiply(d_x_out, d_propagated, mlp.weights.out, d_x_out);
    multiply_tn(d_weights.out, d_propagated, residual_, d_weights.out);
    const float *p = mlp.p.data, *gates = mlp.s.data, *propagated = propagated_.data;
    fill(d_x_in.data, d_x_in.size(), [=](Index j) {
      const Vec s = load(gates + j), rest = Vec(1.f) - s;
      const Vec curvature = s * rest * fma(load(p + j), rest - s, 2.f);  // SiLU''(p)
      return load(d_x_in.data + j) * load(propagated + j) * curvature;
    });
  }

 private:
  Mat residual_, propagated_;  // propagated = residual W_out^T
  Clip activation_clip_, residual_clip_, hidden_clip_;
  float* out_strength_;
};

}  // namespace nestling
