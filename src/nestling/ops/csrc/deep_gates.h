// The gates of a piece of a chunk, as tables of how much of each write is left at each later token.
#pragma once

#include "matrix.h"

namespace nestling {

// Row t: what a matrix holds, after t tokens, of its starting value and of each token's write.
struct Table {
  float* start = nullptr;  // [rows]
  Mat writes;              // [rows, tokens in whole vectors]

  static Table zeros(Scratch& scratch, int rows, int tokens) {
    return {scratch.zeros(rows), scratch.zeros(rows, whole_vectors(tokens))};
  }
  Table from(int row) const { return {start + row, writes.slice(row, writes.rows - row)}; }

  // this[t] += factor * other[i]
  void add_row(int t, float factor, const Table& other, int i) const {
    start[t] += factor * other.start[i];
    add_scaled(writes[t], factor, other.writes[i], writes.cols);
  }

  // The backward pass of `add_row`, where this holds the gradient. Returns the factor's.
  float add_row_backward(int t, float factor, const Table& other, const Table& d_other, int i) const {
    d_other.add_row(i, factor, *this, t);
    return start[t] * other.start[i] + dot(writes[t], other.writes[i], writes.cols);
  }
};

// A layer's change is the sum of two streams. One decays. With momentum, the other adds up the velocities.
enum StreamKind { kDecaying, kSummed, kStreamKinds };

// All that the memories need of the gates, or the gradient of it.
struct Coefficients {
  float* strength = nullptr;     // [tokens]: -(1 - mu) eta, the factor on each token's error
  Table kept[kStreamKinds];      // How each stream enters the change
  Table erasing[kStreamKinds];   // -eta times the row of `kept` before each token
  Table velocity;

  Coefficients() = default;
  Coefficients(Scratch& scratch, int tokens, bool erase, bool momentum) : strength(scratch.zeros(tokens)) {
    for (int s = 0; s < (momentum ? kStreamKinds : 1); ++s) {
      kept[s] = Table::zeros(scratch, tokens + 1, tokens);
      if (erase) erasing[s] = Table::zeros(scratch, tokens, tokens);
    }
    if (momentum) velocity = Table::zeros(scratch, tokens + 1, tokens);
  }

  bool erases() const { return erasing[kDecaying].start != nullptr; }
  int streams() const { return velocity.start ? kStreamKinds : 1; }
};

// One logit for each token, or its gradient. `momentum` may be null.
struct Logits {
  float *rate, *decay, *momentum;
};

// The tables are built by products alone, so a gate of exactly zero is safe.
class Gates {
 public:
  Coefficients tables;

  void forward(Scratch& scratch, int tokens, Logits logits, float max_rate, bool erase) {
    tokens_ = tokens, max_rate_ = max_rate;
    tables = Coefficients(scratch, tokens, erase, logits.momentum != nullptr);
    rate_ = scratch.take(tokens), alpha_ = scratch.take(tokens), mu_ = scratch.take(tokens);
    const Table &kept = tables.kept[kDecaying], &summed = tables.kept[kSummed], &velocity = tables.velocity;
    kept.start[0] = 1.f;
    if (logits.momentum) velocity.start[0] = 1.f;
    for (int t = 0; t < tokens; ++t) {
      rate_[t] = sigmoid(logits.rate[t]), alpha_[t] = sigmoid(logits.decay[t]);
      mu_[t] = logits.momentum ? sigmoid(logits.momentum[t]) : 0.f;
      const float eta = max_rate * rate_[t];
      tables.strength[t] = -(1.f - mu_[t]) * eta;
      kept.add_row(t + 1, alpha_[t], kept, t);
      kept.writes[t + 1][t] = 1.f;
      if (logits.momentum) {
        velocity.add_row(t + 1, mu_[t], velocity, t);
        velocity.writes[t + 1][t] = 1.f;
        summed.add_row(t + 1, alpha_[t], summed, t);
        summed.add_row(t + 1, 1.f, velocity, t + 1);
      }
      for (int s = 0; erase && s < tables.streams(); ++s) tables.erasing[s].add_row(t, -eta, tables.kept[s], t);
    }
  }

  void backward(const Coefficients& d, Logits d_logits) const {
    for (int t = tokens_; t-- > 0;) {
      const float eta = max_rate_ * rate_[t];
      float d_eta = -(1.f - mu_[t]) * d.strength[t], d_alpha = 0.f;
      for (int s = 0; s < tables.streams(); ++s) {
        if (tables.erases()) d_eta -= d.erasing[s].add_row_backward(t, -eta, tables.kept[s], d.kept[s], t);
        d_alpha += d.kept[s].add_row_backward(t + 1, alpha_[t], tables.kept[s], d.kept[s], t);
      }
      d_logits.rate[t] = d_eta * eta * (1.f - rate_[t]);
      d_logits.decay[t] = d_alpha * alpha_[t] * (1.f - alpha_[t]);
      if (d_logits.momentum) {
        d.velocity.add_row(t + 1, 1.f, d.kept[kSummed], t + 1);
        const float d_mu = eta * d.strength[t] + d.velocity.add_row_backward(t + 1, mu_[t], tables.velocity, d.velocity, t);
        d_logits.momentum[t] = d_mu * mu_[t] * (1.f - mu_[t]);
      }
    }
  }

 private:
  int tokens_;
  float max_rate_, *rate_, *alpha_, *mu_;
};

}  // namespace nestling
