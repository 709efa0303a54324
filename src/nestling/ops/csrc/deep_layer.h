// One linear layer of a memory through a piece of a chunk, in closed form:
//   S = mu S + z x^T,   E = alpha E - eta z z^T E + S
// where z is a token's input to the layer and x is its error times the write strength.
#pragma once

#include "deep_gates.h"
#include "product.h"

namespace nestling {

// A layer's matrices and writes, or their gradients. After t tokens, E is the sum over the streams of
//   table.start[t] start + sum_i table.writes[t][i] z_i values_i^T
struct Streams {
  Mat z;                     // [tokens, in]
  Mat start[kStreamKinds];   // E and S, [in, out]
  Mat values[kStreamKinds];  // [tokens, out]. The erasures decay; so does x, unless it goes into the velocity.
};

// Adds to each token's row of `out` a reading of E at its row of x, weighted by that token's row of the tables.
class Probe {
 public:
  // If `out` is the decaying stream's own values, each row depends on those before it: the triangular solve of DGD.
  // An empty `out` only prepares the backward pass.
  void forward(Scratch& scratch, Mat out, Mat x, const Streams& layer, const Table* tables, int streams) {
    x_ = x, streams_ = streams, solves_ = out && out.data == layer.values[kDecaying].data;
    std::copy_n(tables, streams, tables_);
    overlap_ = solves_ && x.rows == 1 ? Mat{} : scratch.take(x.rows, whole_vectors(x.rows));
    if (overlap_) multiply_nt(scratch, overlap_, x, layer.z);
    for (int s = streams; out && s-- > 0;) {
      Scratch::Scope scope(scratch);
      multiply(out, scaled(scratch, s), layer.start[s], out);
      if (!overlap_ || !layer.values[s]) continue;
      const Mat weights = weighted(scratch, s);
      solves_ && s == kDecaying ? substitute(out, weights) : multiply(out, weights, layer.values[s], out);
    }
  }

  // Adds to d_x, d and d_tables. After a solve, d_out becomes the gradient of what `out` held before.
  void backward(Scratch& scratch, Mat d_out, Mat d_x, const Streams& layer, const Streams& d,
                const Table* d_tables) const {
    Scratch::Scope scope(scratch);
    const Mat d_overlap = overlap_ ? scratch.zeros_like(overlap_) : Mat{};
    for (int s = 0; s < streams_; ++s) {
      Scratch::Scope stream_scope(scratch);
      if (overlap_ && layer.values[s]) {
        const Mat weights = weighted(scratch, s), d_weights = scratch.like(weights);
        if (solves_ && s == kDecaying) {
          substitute_transposed(d_out, weights);
        } else {
          multiply_tn(d.values[s], weights, d_out, d.values[s]);
        }
        multiply_nt(scratch, d_weights, d_out, layer.values[s]);
        add_elementwise(d_overlap.data, d_weights.data, tables_[s].writes.data, weights.size());
        add_elementwise(d_tables[s].writes.data, d_weights.data, overlap_.data, weights.size());
      }
      const Mat d_scaled = scratch.like(x_);
      multiply_tn(d.start[s], scaled(scratch, s), d_out, d.start[s]);
      multiply_nt(scratch, d_scaled, d_out, layer.start[s]);
      scale_rows_backward(d_scaled, tables_[s].start, x_, d_tables[s].start, d_x);
    }
    if (!overlap_) return;
    multiply(d_x, d_overlap, layer.z, d_x);
    multiply_tn(d.z, d_overlap, x_, d.z);
  }

 private:
  Mat scaled(Scratch& scratch, int stream) const {
    const Mat result = scratch.like(x_);
    scale_rows(result, tables_[stream].start, x_);
    return result;
  }

  Mat weighted(Scratch& scratch, int stream) const {
    const Mat result = scratch.like(overlap_);
    const float *overlap = overlap_.data, *writes = tables_[stream].writes.data;
    fill(result.data, result.size(), [=](Index j) { return load(overlap + j) * load(writes + j); });
    return result;
  }

  Mat x_, overlap_;
  Table tables_[kStreamKinds];
  int streams_;
  bool solves_;
};

class Layer {
 public:
  // Works out the erasures. May overwrite x. `velocity` is empty without momentum.
  void write(Scratch& scratch, const Coefficients& gates, Mat z, Mat x, Mat change, Mat velocity) {
    streams_ = arrange(scratch, gates, z, x, change, velocity);
    if (gates.erases()) erase_.forward(scratch, streams_.values[kDecaying], z, streams_, gates.erasing, gates.streams());
  }

  // Adds to `out` what the change holds for x after each token's write.
  void read(Scratch& scratch, const Coefficients& gates, Mat out, Mat x) {
    read_.forward(scratch, out, x, streams_, after_writes(gates).tables, gates.streams());
  }

  // The matrices after the last token. They may be the ones given to `write`.
  void finish(Scratch& scratch, const Coefficients& gates, Mat change, Mat velocity) const {
    Scratch::Scope scope(scratch);
    const int n = streams_.z.rows;
    const Term carried = velocity ? Term(streams_.start[kSummed], gates.kept[kSummed].start[n]) : Term();
    const Term kept(streams_.start[kDecaying], gates.kept[kDecaying].start[n]);
    multiply_tn(change, streams_.z, left_in_change(scratch, gates), kept, carried);
    if (!velocity) return;
    multiply_tn(velocity, streams_.z, left_in_velocity(scratch, gates), {streams_.start[kSummed], gates.velocity.start[n]});
  }

  // The backward pass runs these three in turn, adding to d_z, d_x and d_gates. It turns d_change and d_velocity from
  // gradients of the final matrices into those of the starting ones.
  Streams finish_backward(Scratch& scratch, const Coefficients& gates, const Coefficients& d_gates, Mat d_z, Mat d_x,
                          Mat d_change, Mat d_velocity) const {
    const Streams d = arrange(scratch, gates, d_z, d_x, d_change, d_velocity);
    Scratch::Scope scope(scratch);
    const int n = d_z.rows;
    const Mat d_left = scratch.like(d_x);
    multiply(d_left, streams_.z, d_change);
    add_multiply_nt(scratch, d_z, left_in_change(scratch, gates), d_change);
    for (int s = 0; s < gates.streams(); ++s) {
      if (!d.values[s]) continue;
      scale_rows_backward(d_left, gates.kept[s].writes[n], streams_.values[s], d_gates.kept[s].writes[n], d.values[s]);
    }
    if (d_velocity) {
      multiply(d_left, streams_.z, d_velocity);
      add_multiply_nt(scratch, d_z, left_in_velocity(scratch, gates), d_velocity);
      scale_rows_backward(d_left, gates.velocity.writes[n], streams_.values[kSummed], d_gates.velocity.writes[n], d_x);
      const Mat velocity = streams_.start[kSummed];
      d_gates.velocity.start[n] += inner(d_velocity, velocity);
      d_gates.kept[kSummed].start[n] += inner(d_change, velocity);
      combine(d_velocity.data, gates.velocity.start[n], d_velocity.data, gates.kept[kSummed].start[n], d_change.data,
              d_change.size());
    }
    d_gates.kept[kDecaying].start[n] += inner(d_change, streams_.start[kDecaying]);
    scale(d_change.data, gates.kept[kDecaying].start[n], d_change.data, d_change.size());
    return d;
  }

  void read_backward(Scratch& scratch, const Coefficients& d_gates, const Streams& d, Mat d_out, Mat d_input) const {
    read_.backward(scratch, d_out, d_input, streams_, d, after_writes(d_gates).tables);
  }

  void write_backward(Scratch& scratch, const Coefficients& d_gates, const Streams& d) const {
    if (d_gates.erases()) erase_.backward(scratch, d.values[kDecaying], d.z, streams_, d, d_gates.erasing);
  }

 private:
  struct Tables {
    Table tables[kStreamKinds];
  };

  static Tables after_writes(const Coefficients& gates) {
    return {{gates.kept[kDecaying].from(1), gates.streams() > 1 ? gates.kept[kSummed].from(1) : Table{}}};
  }

  static Streams arrange(Scratch& scratch, const Coefficients& gates, Mat z, Mat x, Mat change, Mat velocity) {
    if (!velocity) return {z, {change}, {x}};
    return {z, {change, velocity}, {gates.erases() ? scratch.zeros_like(x) : Mat{}, x}};
  }

  // The sum of all elementwise products, in four independent parts. A weight matrix has whole vectors of rows.
  static float inner(Mat a, Mat b) {
    float parts[4];
    const int part = int(a.size() / 4);
    row_dots(parts, {a.data, 4, part}, {b.data, 4, part});
    return (parts[0] + parts[1]) + (parts[2] + parts[3]);
  }

  // What is left of each token's values after the last token.
  Mat left_in_change(Scratch& scratch, const Coefficients& gates) const {
    const int n = streams_.z.rows, last = gates.streams() - 1;
    const Mat left = scratch.like(streams_.values[last]);
    scale_rows(left, gates.kept[last].writes[n], streams_.values[last]);
    if (last == kSummed && gates.erases()) add_scaled_rows(left, gates.kept[kDecaying].writes[n], streams_.values[kDecaying]);
    return left;
  }

  Mat left_in_velocity(Scratch& scratch, const Coefficients& gates) const {
    const Mat left = scratch.like(streams_.values[kSummed]);
    scale_rows(left, gates.velocity.writes[streams_.z.rows], streams_.values[kSummed]);
    return left;
  }

  Streams streams_;
  Probe erase_, read_;
};

}  // namespace nestling
