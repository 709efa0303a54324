// One head through a piece: its adaptive projections, its gates, and each of its memories.
#pragma once

#include "deep_learner.h"

namespace nestling {

enum Projection { kQuery, kKey, kValue, kRate, kDecay, kProjections };

constexpr int kMaxMemories = 1 + kProjections;

struct Rule {
  bool erase, self_target, read_each_token;
  float max_rate;
  Loss loss;
  int memories;
  int memory_of[kProjections];  // 0 for a fixed projection, since memory 0 is the main one
};

// A piece's inputs, or their gradients.
struct Tokens {
  Mat q, kv;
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

// All of a head's memories. Each takes its turn in the same scratch memory, which so stays in the L1 cache; the
// backward pass works a memory's writes out again just before it needs them.
class Piece {
 public:
  // `readout` is [2,D]. The memo is the main memory's: the others are cheaper to work out than to fetch.
  Piece(Scratch& scratch, const Rule& rule, const Tokens& inputs, float* readout, const Matrices* memories, Memo memo)
      : scratch(scratch),
        rule(rule),
        readout(readout),
        memories(memories),
        memo(memo),
        tokens_(rule.memories > 1 ? project(inputs) : inputs),
        gates_(scratch, inputs.q.rows, squash(), rule.erase),
        lesson_{gates_.tables, tokens_.q, tokens_.kv, erasing_overlap(scratch, gates_.tables, tokens_.k())} {}

  // Each memory's new change and velocity go to `next`, which may be where they came from. An empty `out` skips
  // reading.
  void forward(const Matrices* next, Mat out, float* surprise) const {
    for (int m = 0; m < rule.memories; ++m) {
      Scratch::Scope scope(scratch);
      Learner learner = learn(m);
      if (m == 0 && out) {
        learner.read(out, rule.read_each_token);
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
    const Lesson d_lesson{d_gates, d.q, d.kv, scratch.zeros_like(lesson_.key_overlap)};
    for (int m = 0; m < rule.memories; ++m) {
      Scratch::Scope scope(scratch);
      Learner learner = learn(m);
      if (m == 0) learner.read({}, rule.read_each_token);
      learner.backward(d_lesson, d_memories[m], d_out);
    }
    overlap_backward(d_lesson.key_overlap, tokens_.k(), tokens_.k(), d.k(), d.k());
    gates_.backward(d_gates, d.logits);
    squash_backward(d.logits);
    project_backward(d, d_readout, d_memories);
    return d;
  }

 private:
  Learner learn(int m) const {
    return {scratch, m ? Memo{} : memo, lesson_, memories[m], m > 0 || rule.self_target, rule.loss};
  }

  GateValues squash() const {
    const GateValues &logits = tokens_.logits,
                     values = GateValues::take(scratch, tokens_.q.rows, logits.momentum != nullptr);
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
    const Tokens tokens{rule.memory_of[kQuery] ? scratch.like(inputs.q) : inputs.q, scratch.like(inputs.kv),
                        inputs.logits};
    copy(tokens.kv.data, inputs.kv.data, inputs.kv.size());
    for (int j = 0; j < kProjections; ++j) {
      if (!rule.memory_of[j]) continue;
      Memo none;
      projections_[j].first_layer(scratch, none, inputs.input(j), memories[rule.memory_of[j]].anchored);
      projected_[j] = j < kRate ? project_vector(projections_[j], tokens.input(j)) : project_gate(j, tokens.logit(j));
    }
    return tokens;
  }

  Mat project_vector(const Mlp& mlp, Mat unit) const {
    const Mat y = scratch.like(unit);
    mlp.second_layer(y);
    for (int t = 0; t < y.rows; ++t) scale(unit[t], unit_factor(y[t], y.cols), y[t], y.cols);
    return y;
  }

  // w . M(x) = w . x + (W_out w) . a
  Mat project_gate(int j, float* logits) const {
    const Mlp& mlp = projections_[j];
    const Mat w = direction(readout, j), folded = scratch.take(1, mlp.a.cols);
    multiply_nt(scratch, folded, w, mlp.weights.out);
    for (int t = 0; t < mlp.x.rows; ++t)
      logits[t] += dot(mlp.x[t], w.data, w.cols) + dot(mlp.a[t], folded.data, folded.cols);
    return folded;
  }

  Mat direction(float* readouts, int j) const {
    const int dim = projections_[j].x.cols;
    return {readouts + (j - kRate) * dim, 1, dim};
  }

  // The key comes before the gates, whose memories add to the gradient of its input.
  void project_backward(const Tokens& d, float* d_readout, const Matrices* d_memories) const {
    for (int j = 0; j < kProjections; ++j) {
      if (!rule.memory_of[j]) continue;
      Scratch::Scope scope(scratch);
      const Weights d_weights = d_memories[rule.memory_of[j]].anchored;
      const Mat d_x = d.input(j);
      const Mat d_hidden = j < kRate ? vector_backward(j, d_x, d_weights)
                                     : gate_backward(j, d.logit(j), d_x, direction(d_readout, j), d_weights);
      projections_[j].times_slope(d_hidden, d_hidden);
      projections_[j].first_layer_backward(scratch, d_hidden, d_x, d_weights);
    }
  }

  // Both return the gradient of a. Here d_x comes in as the unit vector's.
  Mat vector_backward(int j, Mat d_x, Weights d_weights) const {
    const Mat y = projected_[j], d_y = scratch.like(y);
    for (int t = 0; t < y.rows; ++t) unit_backward(d_y[t], d_x[t], y[t], unit_factor(y[t], y.cols), y.cols);
    std::fill_n(d_x.data, d_x.size(), 0.f);
    return projections_[j].second_layer_backward(scratch, d_y, d_x, d_weights);
  }

  Mat gate_backward(int j, float* d_logits, Mat d_x, Mat d_w, Weights d_weights) const {
    const Mlp& mlp = projections_[j];
    const Mat w = direction(readout, j), d{d_logits, 1, d_x.rows};
    const Mat d_folded = scratch.like(projected_[j]), d_a = scratch.like(mlp.a);
    multiply(d_folded, d, mlp.a);
    multiply(d_w, d, mlp.x, d_w);
    multiply(d_w, d_folded, mlp.weights.out, d_w);
    multiply_tn(d_weights.out, d_folded, w, d_weights.out);
    multiply_tn(d_x, d, w, d_x);
    multiply_tn(d_a, d, projected_[j]);
    return d_a;
  }

  Scratch& scratch;
  const Rule& rule;
  float* readout;
  const Matrices* memories;
  const Memo memo;
  Mlp projections_[kProjections];
  Mat projected_[kProjections];  // M(x) for a vector; W_out times the readout for a gate
  const Tokens tokens_;
  const Gates gates_;
  const Lesson lesson_;
};

}  // namespace nestling
