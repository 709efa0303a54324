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
  Logits logits;

  Mat k() const { return kv.slice(0, q.rows); }
  Mat v() const { return kv.slice(q.rows, q.rows); }

  // The vectors that a projection's memory reads.
  Mat input(int projection) const { return projection == kQuery ? q : projection == kValue ? v() : k(); }
  float* logit(int projection) const { return projection == kRate ? logits.rate : logits.decay; }

  static Tokens take(Scratch& scratch, int tokens, int dim, bool momentum) {
    const Logits logits{scratch.take(tokens), scratch.take(tokens), momentum ? scratch.take(tokens) : nullptr};
    return {scratch.take(tokens, dim), scratch.take(2 * tokens, dim), logits};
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
  // Reads the targets from the memory itself if `self_target`.
  void write(Scratch& scratch, const Coefficients& gates, const Tokens& tokens, const Matrices& m, bool self_target) {
    const int n = tokens.q.rows;
    mlp_.forward(scratch, self_target ? tokens.kv : tokens.k(), m.anchored);
    errors_.forward(scratch, mlp_, self_target ? mlp_.y.slice(n, n) : tokens.v(), gates.strength);
    in_.write(scratch, gates, tokens.k(), errors_.x_in, m.change.in, m.velocity.in);
    out_.write(scratch, gates, errors_.z_out, errors_.x_out, m.change.out, m.velocity.out);
  }

  float loss(int t) const { return errors_.loss(t); }

  // Reads at q after each token's write.
  void read(Scratch& scratch, const Coefficients& gates, Mlp& reading, Mat q, Weights trained) {
    reading.first_layer(scratch, q, trained);
    in_.read(scratch, gates, reading.p, q);
    reading.second_layer(scratch);
    out_.read(scratch, gates, reading.y, reading.a);
  }

  void finish(Scratch& scratch, const Coefficients& gates, Weights change, Weights velocity) const {
    in_.finish(scratch, gates, change.in, velocity.in);
    out_.finish(scratch, gates, change.out, velocity.out);
  }

  // `reading` is null unless `read` ran. Adds to d_gates and d_tokens, and takes d back to the piece's start.
  void backward(Scratch& scratch, const Coefficients& gates, const Coefficients& d_gates, const Tokens& d_tokens,
                const Matrices& d, const Mlp* reading, Mat d_reading) const {
    Scratch::Scope scope(scratch);
    const Mat d_x_in = scratch.zeros_like(errors_.x_in), d_z_out = scratch.zeros_like(errors_.z_out);
    const Mat d_y = scratch.zeros_like(mlp_.y), d_residual = d_y.slice(0, d_x_in.rows);
    const Streams d_in = in_.finish_backward(scratch, gates, d_gates, d_tokens.k(), d_x_in, d.change.in, d.velocity.in);
    const Streams d_out = out_.finish_backward(scratch, gates, d_gates, d_z_out, d_residual, d.change.out, d.velocity.out);
    if (reading) {
      const Mat d_hidden = reading->second_layer_backward(scratch, d_reading, d.trained);
      out_.read_backward(scratch, d_gates, d_out, d_reading, d_hidden);
      reading->times_slope(d_hidden, d_hidden);
      in_.read_backward(scratch, d_gates, d_in, d_hidden, d_tokens.q);
      reading->first_layer_backward(scratch, d_reading, d_hidden, d_tokens.q, d.trained);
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
  Mlp mlp_;
  Errors errors_;
  Layer in_, out_;
};

class Piece {
 public:
  // `readout` is [2,D]. Each memory's new change and velocity go to `next`, which may be `memories` or null.
  void forward(Scratch& scratch, const Rule& rule, const Tokens& inputs, const float* readout, const Matrices* memories,
               const Matrices* next) {
    const Tokens tokens = rule.memories > 1 ? project(scratch, rule, inputs, readout, memories) : inputs;
    gates_.forward(scratch, tokens.q.rows, tokens.logits, rule.max_rate, rule.erase);
    for (int m = 0; m < rule.memories; ++m) {
      learners_[m].write(scratch, gates_.tables, tokens, memories[m], m > 0 || rule.self_target);
      if (m == 0 && rule.read_each_token) learners_[0].read(scratch, gates_.tables, reading_, tokens.q, memories[0].trained);
      if (m == 0 && !rule.read_each_token) reading_.forward(scratch, tokens.q, memories[0].anchored);
      if (next) learners_[m].finish(scratch, gates_.tables, next[m].change, next[m].velocity);
    }
  }

  Mat output() const { return reading_.y; }
  float surprise(int t) const { return learners_[0].loss(t); }

  // Returns the inputs' gradients. Adds to d_readout, and takes d_memories back to the piece's start.
  Tokens backward(Scratch& scratch, const Rule& rule, Mat d_out, const float* readout, float* d_readout,
                  const Matrices* d_memories) const {
    const bool momentum = gates_.tables.streams() > 1;
    const Tokens d = Tokens::take(scratch, d_out.rows, d_out.cols, momentum);
    std::fill_n(d.q.data, d.q.size(), 0.f), std::fill_n(d.kv.data, d.kv.size(), 0.f);
    const Coefficients d_gates(scratch, d_out.rows, rule.erase, momentum);
    if (!rule.read_each_token) reading_.backward(scratch, d_out, d.q, d_memories[0].anchored);
    for (int m = 0; m < rule.memories; ++m) {
      const Mlp* reading = m == 0 && rule.read_each_token ? &reading_ : nullptr;
      learners_[m].backward(scratch, gates_.tables, d_gates, d, d_memories[m], reading, d_out);
    }
    gates_.backward(d_gates, d.logits);
    project_backward(scratch, rule, d, readout, d_readout, d_memories);
    return d;
  }

 private:
  // The adaptive projections (83). Logits change in place.
  Tokens project(Scratch& scratch, const Rule& rule, const Tokens& inputs, const float* readout, const Matrices* memories) {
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
  void project_backward(Scratch& scratch, const Rule& rule, const Tokens& d, const float* readout, float* d_readout,
                        const Matrices* d_memories) const {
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

  Mlp projections_[kProjections], reading_;
  Gates gates_;
  Learner learners_[kMaxMemories];
};

}  // namespace nestling
