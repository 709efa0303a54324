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
  float* strength = nullptr;    // [tokens]: -(1 - mu) eta, the factor on each token's error
  Table kept[kStreamKinds];     // How each stream enters the change
  Table erasing[kStreamKinds];  // -eta times the row of `kept` before each token
  Table velocity;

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

// eta, alpha and mu for each token; or their logits, or gradients. `momentum` may be null.
struct GateValues {
  float *rate, *decay, *momentum;

  static GateValues take(Scratch& scratch, int tokens, bool momentum) {
    return {scratch.take(tokens), scratch.take(tokens), momentum ? scratch.take(tokens) : nullptr};
  }
};

// The tables are built by products alone, so a gate of exactly zero is safe.
class Gates {
 public:
  const GateValues values;
  const Coefficients tables;

  Gates(Scratch& scratch, int tokens, GateValues given, bool erase)
      : values(given), tables(scratch, tokens, erase, given.momentum != nullptr), tokens_(tokens) {
    const Table &kept = tables.kept[kDecaying], &summed = tables.kept[kSummed], &velocity = tables.velocity;
    kept.start[0] = 1.f;
    if (values.momentum) velocity.start[0] = 1.f;
    for (int t = 0; t < tokens; ++t) {
      const float eta = values.rate[t], alpha = values.decay[t];
      tables.strength[t] = -(1.f - mu(t)) * eta;
      kept.add_row(t + 1, alpha, kept, t);
      kept.writes[t + 1][t] = 1.f;
      if (values.momentum) {
        velocity.add_row(t + 1, mu(t), velocity, t);
        velocity.writes[t + 1][t] = 1.f;
        summed.add_row(t + 1, alpha, summed, t);
        summed.add_row(t + 1, 1.f, velocity, t + 1);
      }
      for (int s = 0; erase && s < tables.streams(); ++s) tables.erasing[s].add_row(t, -eta, tables.kept[s], t);
    }
  }

  Coefficients zero_gradient(Scratch& scratch) const {
    return {scratch, tokens_, tables.erases(), values.momentum != nullptr};
  }

  void backward(const Coefficients& d, GateValues d_values) const {
    for (int t = tokens_; t-- > 0;) {
      const float eta = values.rate[t];
      float d_eta = -(1.f - mu(t)) * d.strength[t], d_alpha = 0.f;
      for (int s = 0; s < tables.streams(); ++s) {
        if (tables.erases()) d_eta -= d.erasing[s].add_row_backward(t, -eta, tables.kept[s], d.kept[s], t);
        d_alpha += d.kept[s].add_row_backward(t + 1, values.decay[t], tables.kept[s], d.kept[s], t);
      }
      d_values.rate[t] = d_eta, d_values.decay[t] = d_alpha;
      if (!values.momentum) continue;
      d.velocity.add_row(t + 1, 1.f, d.kept[kSummed], t + 1);
      const float carried = d.velocity.add_row_backward(t + 1, mu(t), tables.velocity, d.velocity, t);
      d_values.momentum[t] = eta * d.strength[t] + carried;
    }
  }

 private:
  float mu(int t) const { return values.momentum ? values.momentum[t] : 0.f; }

  const int tokens_;
};

}  // namespace nestling
