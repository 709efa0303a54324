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

// Where the forward pass leaves products for the backward pass, in order. Those that do not fit are worked out again.
struct Memo {
  float* next = nullptr;
  Index room = 0;
  bool is_filled = false;

  template <class Compute>
  Mat matrix(Scratch& scratch, int rows, int cols, Compute compute) {
    const bool fits = Index(rows) * cols <= room;
    const Mat result = fits ? Mat{next, rows, cols} : scratch.take(rows, cols);
    if (fits) next += result.size(), room -= result.size();
    if (!fits || !is_filled) compute(result);
    return result;
  }
};

// y = x + SiLU(x W_in) W_out, in steps, since each use has its own shortcut through the second layer.
struct Mlp {
  Weights weights;
  Mat x, p, s, a;  // s = sigmoid(p), a = p s

  // `amend(p)` may add to the first layer's output.
  template <class Amend>
  void first_layer(Scratch& scratch, Memo& memo, Mat input, Weights w, Amend amend) {
    x = input, weights = w;
    p = memo.matrix(scratch, x.rows, w.in.cols, [&](Mat result) { multiply(result, x, w.in), amend(result); });
    activate(scratch);
  }

  void first_layer(Scratch& scratch, Memo& memo, Mat input, Weights w) {
    first_layer(scratch, memo, input, w, [](Mat) {});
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

  void second_layer(Mat y) const { multiply(y, a, weights.out, x); }

  // Returns the gradient of a. Here and below, gradients add to d_x and d_weights.
  Mat second_layer_backward(Scratch& scratch, Mat d_y, Mat d_x, Weights d_weights) const {
    const Mat d_a = scratch.like(a);
    add(d_x.data, d_y.data, d_x.size());
    multiply_nt(scratch, d_a, d_y, weights.out);
    multiply_tn(d_weights.out, a, d_y, d_weights.out);
    return d_a;
  }

  // Multiplies the leading rows by SiLU'(p).
  void times_slope(Mat out, Mat rows) const {
    const float *activations = a.data, *gates = s.data;
    fill(out.data, rows.size(),
         [=](Index j) { return load(rows.data + j) * silu_slope(load(activations + j), load(gates + j)); });
  }

  void first_layer_backward(Scratch& scratch, Mat d_p, Mat d_x, Weights d_weights) const {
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

// The inner loss, by its gradient at the memory's output: clamp(fit M(k) - target, -limit, limit).
struct Loss {
  float fit;    // 1, or 0 for the dot product
  float limit;  // Huber's threshold, or 0 for none
};

// The gradient of the inner loss as each layer's input and error, both clipped, the error times the strength.
// The first layer's input is k itself.
class Errors {
 public:
  Mat x_in, z_out, x_out;

  // kv holds the keys and then the values. The target is M(v) if `self_target`, and otherwise v.
  Errors(Scratch& scratch, Memo& memo, Mat kv, Weights weights, bool self_target, Loss loss, const float* strength)
      : strength_(strength), loss_(loss) {
    const int n = kv.rows / 2;
    mlp_.first_layer(scratch, memo, self_target ? kv : kv.slice(0, n), weights);
    const Mat a = mlp_.a.slice(0, n), hidden_error = scratch.like(a);
    net_ = self_target ? scratch.like(a) : loss.fit ? a : scratch.zeros_like(a);
    if (self_target) combine(net_.data, loss.fit, a.data, -1.f, mlp_.a[n], a.size());
    residual_ = unclamped_ = memo.matrix(
        scratch, n, kv.cols, [&](Mat r) { multiply(r, net_, weights.out, {kv, loss.fit}, {kv.slice(n, n), -1.f}); });
    if (loss.limit) {
      residual_ = scratch.like(unclamped_);
      for (Index j = 0; j < residual_.size(); ++j) {
        residual_.data[j] = std::clamp(unclamped_.data[j], -loss.limit, loss.limit);
      }
    }
    propagated_ = memo.matrix(scratch, n, a.cols, [&](Mat h) { multiply_nt(scratch, h, residual_, weights.out); });
    mlp_.times_slope(hidden_error, propagated_);
    activation_clip_.measure(scratch, a);
    residual_clip_.measure(scratch, residual_);
    hidden_clip_.measure(scratch, hidden_error);
    out_strength_ = scratch.take(n);
    for (int t = 0; t < n; ++t) out_strength_[t] = strength[t] * activation_clip_.shrink[t];
    x_in = hidden_clip_.apply(scratch, strength);
    z_out = activation_clip_.apply(scratch, nullptr);
    x_out = residual_clip_.apply(scratch, out_strength_);
  }

  float loss(int t) const { return residual_clip_.squares[t] / 2; }

  // Overwrites the gradients of x_in, z_out and x_out, and adds to the rest.
  void backward(Scratch& scratch, Mat d_x_in, Mat d_z_out, Mat d_x_out, Mat d_kv, float* d_strength,
                Weights d_weights) const {
    clips_backward(scratch, d_x_in, d_z_out, d_x_out, d_strength);
    const Mat d_hidden_error = d_x_in, d_a = d_z_out, d_residual = d_x_out;
    const Mat d_propagated = scratch.like(propagated_), d_net = scratch.like(net_), d_p = scratch.like(mlp_.p);
    mlp_.times_slope(d_propagated, d_hidden_error);
    multiply(d_residual, d_propagated, mlp_.weights.out, d_residual);
    multiply_tn(d_weights.out, d_propagated, residual_, d_weights.out);
    for (Index j = 0; loss_.limit && j < d_residual.size(); ++j) {
      if (std::abs(unclamped_.data[j]) > loss_.limit) d_residual.data[j] = 0.f;
    }
    multiply_tn(d_weights.out, net_, d_residual, d_weights.out);
    multiply_nt(scratch, d_net, d_residual, mlp_.weights.out);
    add_scaled(d_kv.data, loss_.fit, d_residual.data, d_residual.size());
    add_scaled(d_kv[d_residual.rows], -1.f, d_residual.data, d_residual.size());

    const float *p = mlp_.p.data, *gates = mlp_.s.data, *a = mlp_.a.data, *propagated = propagated_.data;
    const Index n = d_net.size();
    const float fit = loss_.fit;
    fill(d_p.data, n, [=](Index j) {
      const Vec s = load(gates + j), rest = Vec(1.f) - s;
      const Vec curvature = s * rest * fma(load(p + j), rest - s, 2.f);  // SiLU''(p)
      const Vec through_slope = load(d_hidden_error.data + j) * load(propagated + j) * curvature;
      return fma(fma(load(d_net.data + j), fit, load(d_a.data + j)), silu_slope(load(a + j), s), through_slope);
    });
    fill(d_p.data + n, d_p.size() - n, [=](Index j) {  // The values' rows, with a self target
      return (Vec(0.f) - load(d_net.data + j)) * silu_slope(load(a + n + j), load(gates + n + j));
    });
    mlp_.first_layer_backward(scratch, d_p, d_kv.slice(0, d_p.rows), d_weights);
  }

 private:
  // In place, to the gradients of the hidden error, of a and of the residual.
  void clips_backward(Scratch& scratch, Mat d_x_in, Mat d_z_out, Mat d_x_out, float* d_strength) const {
    const float* d_in_strength = hidden_clip_.backward(scratch, d_x_in, strength_, nullptr);
    float* d_out_strength = residual_clip_.backward(scratch, d_x_out, out_strength_, nullptr);
    for (int t = 0; t < residual_.rows; ++t) {
      d_strength[t] += d_in_strength[t] + d_out_strength[t] * activation_clip_.shrink[t];
      d_out_strength[t] *= strength_[t];
    }
    activation_clip_.backward(scratch, d_z_out, nullptr, d_out_strength);
  }

  const float* strength_;
  Loss loss_;
  Mlp mlp_;
  Mat net_;                                // `fit` times the activations at k, less those at v with a self target
  Mat unclamped_, residual_, propagated_;  // The loss's gradient before and after the clamp, and that times W_out^T
  Clip activation_clip_, residual_clip_, hidden_clip_;
  float* out_strength_;
};

}  // namespace nestling
