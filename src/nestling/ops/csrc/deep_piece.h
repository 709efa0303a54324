// One head through a piece: consecutive real tokens of one chunk, whose errors are all taken at the same weights.
#pragma once

#include "deep_layer.h"
#include "deep_mlp.h"

namespace nestling {

enum Projection { kQuery, kKey, kValue, kRate, kDecay, kProjections };

constexpr int kMaxMemories = 1 + kProjections;

struct Rule {
  bool erase, self_target, read_each_token;
  float max_rate;
  int memories;
  int memory_of[kProjections];  // 0 for a fixed projection, since memory 0 is the main one
};

// A piece's inputs, or their gradients.
struct Tokens {
  Mat q, kv;  // kv holds the keys and then the values, so that one product serves both.
  GateValues logits;

  Mat k() const { return kv.slice(0, q.rows); }
  Mat v() const { return kv.slice(q.rows, q.rows); }

  // The vectors that a projection's memory reads.
  Mat input(int projection) const { return projection == kQuery ? q : projection == kValue ? v() : k(); }
  float* logit(int projection) const { return projection == kRate ? logits.rate : logits.decay; }

  static Tokens take(Scratch& scratch, int tokens, int dim, bool momentum) {
    return {scratch.take(tokens, dim), scratch.take(2 * tokens, dim), GateValues::take(scratch, tokens, momentum)};
  }
};

// One memory's matrices at a piece's start, or their gradients.
struct Matrices {
  Weights trained;
  Weights anchored;  // trained + the change as the chunk opened
  Weights change, velocity;
};

// One memory learning from a piece.
class Learner {
 public:
  // Works out the writes. The targets are the memory's own if `self_target`.
  Learner(Scratch& scratch, const Coefficients& gates, const Tokens& tokens, const Matrices& m, bool self_target)
      : scratch(scratch), gates(gates) {
    const int n = tokens.q.rows;
    mlp_.forward(scratch, self_target ? tokens.kv : tokens.k(), m.anchored);
    errors_.forward(scratch, mlp_, self_target ? mlp_.y.slice(n, n) : tokens.v(), gates.strength);
    in_.write(scratch, gates, tokens.k(), errors_.x_in, m.change.in, m.velocity.in);
    out_.write(scratch, gates, errors_.z_out, errors_.x_out, m.change.out, m.velocity.out);
  }

  float loss(int t) const { return errors_.loss(t); }

  // Reads at q after each token's write, or at the chunk's start. An empty `out` only prepares the backward pass.
  void read(Mat out, Mat q, const Matrices& m, bool each_token) {
    reads_ = true, each_token_ = each_token;
    reading_.first_layer(scratch, q, each_token ? m.trained : m.anchored);
    if (each_token) in_.read(scratch, gates, reading_.p, q);
    reading_.activate(scratch);
    if (out) reading_.second_layer(out);
    if (each_token) out_.read(scratch, gates, out, reading_.a);
  }

  void finish(Weights change, Weights velocity) const {
    in_.finish(scratch, gates, change.in, velocity.in);
    out_.finish(scratch, gates, change.out, velocity.out);
  }

  // Adds to d_gates and d_tokens, and takes d back to the piece's start.
  void backward(const Coefficients& d_gates, const Tokens& d_tokens, const Matrices& d, Mat d_reading) const {
    const Mat d_x_in = scratch.zeros_like(errors_.x_in), d_z_out = scratch.zeros_like(errors_.z_out);
    const Mat d_y = scratch.zeros_like(mlp_.y), d_residual = d_y.slice(0, d_x_in.rows);
    const Streams d_in = in_.finish_backward(scratch, gates, d_gates, d_tokens.k(), d_x_in, d.change.in, d.velocity.in);
    const Streams d_out = out_.finish_backward(scratch, gates, d_gates, d_z_out, d_residual, d.change.out, d.velocity.out);
    if (reads_) {
      Scratch::Scope scope(scratch);
      const Weights d_read = each_token_ ? d.trained : d.anchored;
      const Mat d_hidden = reading_.second_layer_backward(scratch, d_reading, d_read);
      if (each_token_) out_.read_backward(scratch, d_gates, d_out, d_reading, d_hidden);
      reading_.times_slope(d_hidden, d_hidden);
      if (each_token_) in_.read_backward(scratch, d_gates, d_in, d_hidden, d_tokens.q);
      reading_.first_layer_backward(scratch, d_reading, d_hidden, d_tokens.q, d_read);
    }
    in_.write_backward(scratch, d_gates, d_in);
    out_.write_backward(scratch, d_gates, d_out);
    errors_.backward(scratch, mlp_, gates.strength, d_x_in, d_z_out, d_residual, d_gates.strength, d.anchored);

    const bool self_target = d_y.rows > d_residual.rows;
    add_scaled(self_target ? d_y[d_residual.rows] : d_tokens.v().data, -1.f, d_residual.data, d_residual.size());
    const Mat d_hidden = mlp_.second_layer_backward(scratch, d_y, d.anchored);
    add(d_hidden.data, d_z_out.data, d_z_out.size());
    mlp_.times_slope(d_hidden, d_hidden);
    add(d_hidden.data, d_x_in.data, d_x_in.size());
    mlp_.first_layer_backward(scratch, d_y, d_hidden, d_tokens.kv.slice(0, d_y.rows), d.anchored);
  }

 private:
  Scratch& scratch;
  const Coefficients& gates;
  Mlp mlp_, reading_;
  Errors errors_;
  Layer in_, out_;
  bool reads_ = false, each_token_ = false;
};

// All of a head's memories. Each takes its turn in the same scratch memory, which so stays in the L1 cache; the
// backward pass works a memory's writes out again just before it needs them.
class Piece {
 public:
  // `readout` is [2,D].
  Piece(Scratch& scratch, const Rule& rule, const Tokens& inputs, const float* readout, const Matrices* memories)
      : scratch(scratch), rule(rule), readout(readout), memories(memories),
        tokens_(rule.memories > 1 ? project(inputs) : inputs), gates_(scratch, inputs.q.rows, squash(), rule.erase) {}

  // Each memory's new change and velocity go to `next`, which may be where they came from. An empty `out` skips reading.
  void forward(const Matrices* next, Mat out, float* surprise) const {
    for (int m = 0; m < rule.memories; ++m) {
      Scratch::Scope scope(scratch);
      Learner learner = learn(m);
      if (m == 0 && out) {
        learner.read(out, tokens_.q, memories[0], rule.read_each_token);
        for (int t = 0; t < out.rows; ++t) surprise[t] = learner.loss(t);
      }
      learner.finish(next[m].change, next[m].velocity);
    }
  }

  // Returns the inputs' gradients. Adds to d_readout, and takes d_memories back to the piece's start.
  Tokens backward(Mat d_out, float* d_readout, const Matrices* d_memories) const {
    const bool momentum = gates_.tables.streams() > 1;
    const Tokens d = Tokens::take(scratch, d_out.rows, d_out.cols, momentum);
    std::fill_n(d.q.data, d.q.size(), 0.f), std::fill_n(d.kv.data, d.kv.size(), 0.f);
    const Coefficients d_gates = gates_.zero_gradient(scratch);
    for (int m = 0; m < rule.memories; ++m) {
      Scratch::Scope scope(scratch);
      Learner learner = learn(m);
      if (m == 0) learner.read({}, tokens_.q, memories[0], rule.read_each_token);
      learner.backward(d_gates, d, d_memories[m], d_out);
    }
    gates_.backward(d_gates, d.logits);
    squash_backward(d.logits);
    project_backward(d, d_readout, d_memories);
    return d;
  }

 private:
  Learner learn(int m) const { return {scratch, gates_.tables, tokens_, memories[m], m > 0 || rule.self_target}; }

  GateValues squash() const {
    const GateValues &logits = tokens_.logits, values = GateValues::take(scratch, tokens_.q.rows, logits.momentum != nullptr);
    for (int t = 0; t < tokens_.q.rows; ++t) {
      values.rate[t] = rule.max_rate * sigmoid(logits.rate[t]), values.decay[t] = sigmoid(logits.decay[t]);
      if (logits.momentum) values.momentum[t] = sigmoid(logits.momentum[t]);
    }
    return values;
  }

  void squash_backward(GateValues d) const {
    const GateValues& values = gates_.values;
    for (int t = 0; t < tokens_.q.rows; ++t) {
      d.rate[t] *= values.rate[t] * (1.f - values.rate[t] / rule.max_rate);
      d.decay[t] *= values.decay[t] * (1.f - values.decay[t]);
      if (d.momentum) d.momentum[t] *= values.momentum[t] * (1.f - values.momentum[t]);
    }
  }

  // The adaptive projections (83). Logits change in place.
  Tokens project(const Tokens& inputs) {
    const Tokens tokens{rule.memory_of[kQuery] ? scratch.like(inputs.q) : inputs.q, scratch.like(inputs.kv), inputs.logits};
    copy(tokens.kv.data, inputs.kv.data, inputs.kv.size());
    for (int j = 0; j < kProjections; ++j) {
      if (!rule.memory_of[j]) continue;
      projections_[j].forward(scratch, inputs.input(j), memories[rule.memory_of[j]].anchored);
      const Mat y = projections_[j].y, unit = tokens.input(j);
      for (int t = 0; t < y.rows; ++t) {
        if (j < kRate) {
          scale(unit[t], unit_factor(y[t], y.cols), y[t], y.cols);
        } else {
          tokens.logit(j)[t] += dot(y[t], readout + (j - kRate) * y.cols, y.cols);
        }
      }
    }
    return tokens;
  }

  // The key comes before the gates, whose memories add to the gradient of its input.
  void project_backward(const Tokens& d, float* d_readout, const Matrices* d_memories) const {
    for (int j = 0; j < kProjections; ++j) {
      if (!rule.memory_of[j]) continue;
      Scratch::Scope scope(scratch);
      const Mat y = projections_[j].y, d_y = scratch.like(y), d_input = d.input(j);
      for (int t = 0; t < y.rows; ++t) {
        if (j < kRate) {
          unit_backward(d_y[t], d_input[t], y[t], unit_factor(y[t], y.cols), y.cols);
        } else {
          scale(d_y[t], d.logit(j)[t], readout + (j - kRate) * y.cols, y.cols);
          add_scaled(d_readout + (j - kRate) * y.cols, d.logit(j)[t], y[t], y.cols);
        }
      }
      if (j < kRate) std::fill_n(d_input.data, d_input.size(), 0.f);
      projections_[j].backward(scratch, d_y, d_input, d_memories[rule.memory_of[j]].anchored);
    }
  }

  Scratch& scratch;
  const Rule& rule;
  const float* readout;
  const Matrices* memories;
  Mlp projections_[kProjections];
  const Tokens tokens_;
  const Gates gates_;
};

}  // namespace nestling
