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

// x z^T: how much each token's reader x picks up of each token's write at z.
inline Mat overlap(Scratch& scratch, Mat x, Mat z) {
  const Mat result = scratch.take(x.rows, whole_vectors(x.rows));
  multiply_nt(scratch, result, x, z);
  return result;
}

// The same for erasing, which reads earlier tokens only. Empty where there are none.
inline Mat erasing_overlap(Scratch& scratch, const Coefficients& gates, Mat z) {
  return gates.erases() && z.rows > 1 ? overlap(scratch, z, z) : Mat{};
}

inline void overlap_backward(Mat d_overlap, Mat x, Mat z, Mat d_x, Mat d_z) {
  if (d_overlap.rows == 0) return;
  multiply(d_x, d_overlap, z, d_x);
  multiply_tn(d_z, d_overlap, x, d_z);
}

// Adds to each token's row of `out` a reading of E at its row of x, weighted by that token's row of the tables.
class Probe {
 public:
  // If `out` is the decaying stream's own values, each row depends on those before it: the triangular solve of DGD.
  // An empty `out` only prepares the backward pass.
  void forward(Scratch& scratch, Mat out, Mat x, Mat overlap, const Streams& layer, const Table* tables, int streams) {
    x_ = x, overlap_ = overlap, streams_ = streams, solves_ = out && out.data == layer.values[kDecaying].data;
    std::copy_n(tables, streams, tables_);
    for (int s = streams; out && s-- > 0;) {
      Scratch::Scope scope(scratch);
      multiply(out, scaled(scratch, s), layer.start[s], out);
      if (!overlap_ || !layer.values[s]) continue;
      const Mat weights = weighted(scratch, s);
      solves_&& s == kDecaying ? substitute(out, weights) : multiply(out, weights, layer.values[s], out);
    }
  }

  // Adds to d_x, d_overlap, d and d_tables. After a solve, d_out becomes the gradient of what `out` held before.
  void backward(Scratch& scratch, Mat d_out, Mat d_x, Mat d_overlap, const Streams& layer, const Streams& d,
                const Table* d_tables) const {
    for (int s = 0; s < streams_; ++s) {
      Scratch::Scope scope(scratch);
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
  void write(Scratch& scratch, const Coefficients& gates, Mat z, Mat z_overlap, Mat x, Mat change, Mat velocity) {
    streams_ = arrange(scratch, gates, z, x, change, velocity);
    if (!gates.erases()) return;
    erase_.forward(scratch, streams_.values[kDecaying], z, z_overlap, streams_, gates.erasing, gates.streams());
  }

  // Adds to `out` what the change holds for x after each token's write.
  void read(Scratch& scratch, const Coefficients& gates, Mat out, Mat x) {
    read_.forward(scratch, out, x, overlap(scratch, x, streams_.z), streams_, after_writes(gates).tables,
                  gates.streams());
  }

  // The matrices after the last token. They may be the ones given to `write`.
  void finish(Scratch& scratch, const Coefficients& gates, Mat change, Mat velocity) const {
    Scratch::Scope scope(scratch);
    const int n = streams_.z.rows;
    const Term carried = velocity ? Term(streams_.start[kSummed], gates.kept[kSummed].start[n]) : Term();
    const Term kept(streams_.start[kDecaying], gates.kept[kDecaying].start[n]);
    multiply_tn(change, streams_.z, left_in_change(scratch, gates), kept, carried);
    if (!velocity) return;
    multiply_tn(velocity, streams_.z, left_in_velocity(scratch, gates),
                {streams_.start[kSummed], gates.velocity.start[n]});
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
    }
    d_velocity ? carry_back<true>(gates, d_gates, d_change, d_velocity)
               : carry_back<false>(gates, d_gates, d_change, {});
    return d;
  }

  void read_backward(Scratch& scratch, const Coefficients& d_gates, const Streams& d, Mat input, Mat d_out,
                     Mat d_input) const {
    const Mat d_overlap = scratch.zeros(input.rows, whole_vectors(input.rows));
    read_.backward(scratch, d_out, d_input, d_overlap, streams_, d, after_writes(d_gates).tables);
    overlap_backward(d_overlap, input, streams_.z, d_input, d.z);
  }

  void write_backward(Scratch& scratch, const Coefficients& d_gates, const Streams& d, Mat d_z_overlap) const {
    if (!d_gates.erases()) return;
    erase_.backward(scratch, d.values[kDecaying], d.z, d_z_overlap, streams_, d, d_gates.erasing);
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

  // The part of `finish_backward` that concerns the starting matrices, in one pass over them.
  template <bool Momentum>
  void carry_back(const Coefficients& gates, const Coefficients& d_gates, Mat d_change, Mat d_velocity) const {
    const int n = streams_.z.rows;
    const float *change = streams_.start[kDecaying].data, *velocity = streams_.start[kSummed].data;
    const Vec kept = gates.kept[kDecaying].start[n];
    const Vec summed = Momentum ? gates.kept[kSummed].start[n] : 0.f,
              carried = Momentum ? gates.velocity.start[n] : 0.f;
    Vec d_kept = 0.f, d_summed = 0.f, d_carried = 0.f;
    for (Index j = 0, size = d_change.size(); j < size; j += 2 * kLanes) {  // Pairs shorten the chains of additions.
      const Index i = j + kLanes;
      const Vec d0 = load(d_change.data + j), d1 = load(d_change.data + i);
      d_kept = d_kept + fma(d0, load(change + j), d1 * load(change + i));
      store(d_change.data + j, d0 * kept), store(d_change.data + i, d1 * kept);
      if constexpr (Momentum) {
        const Vec s0 = load(velocity + j), s1 = load(velocity + i), e0 = load(d_velocity.data + j),
                  e1 = load(d_velocity.data + i);
        d_summed = d_summed + fma(d0, s0, d1 * s1), d_carried = d_carried + fma(e0, s0, e1 * s1);
        store(d_velocity.data + j, fma(e0, carried, d0 * summed)),
            store(d_velocity.data + i, fma(e1, carried, d1 * summed));
      }
    }
    d_gates.kept[kDecaying].start[n] += sum(d_kept);
    if (Momentum) d_gates.kept[kSummed].start[n] += sum(d_summed), d_gates.velocity.start[n] += sum(d_carried);
  }

  // What is left of each token's values after the last token.
  Mat left_in_change(Scratch& scratch, const Coefficients& gates) const {
    const int n = streams_.z.rows, last = gates.streams() - 1;
    const Mat left = scratch.like(streams_.values[last]);
    scale_rows(left, gates.kept[last].writes[n], streams_.values[last]);
    if (last == kSummed && gates.erases())
      add_scaled_rows(left, gates.kept[kDecaying].writes[n], streams_.values[kDecaying]);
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
