// What a kernel is given: named contiguous arrays, named numbers, and threads to run on.
#pragma once

#include <functional>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

#include "matrix.h"

namespace nestling {

using Shape = std::vector<Index>;

enum class Type { kFloat32, kInt64, kBool, kInt8, kBfloat16 };

struct Array {
  void* data;
  Type type;
  Shape shape;
};

class Call {
 public:
  std::map<std::string, Array> arrays;
  std::map<std::string, double> options;
  int threads = 1;
  uintptr_t openmp_entry = 0;  // The host's GOMP_parallel, or 0 to start threads for each call.

  // Runs the kernel of this name.
  void run(const std::string& kernel) const;

  bool has(const std::string& name) const { return arrays.count(name) != 0; }
  double option(const std::string& name) const { return options.at(name); }
  const Shape& shape(const std::string& name) const { return array(name).shape; }
  Type type(const std::string& name) const { return array(name).type; }
  Index size(const std::string& name, size_t axis) const { return shape(name).at(axis); }

  // A feature axis, which must be whole vectors.
  int features(const std::string& name, size_t axis) const;

  // Python has checked the arguments. These check each array again, since a slip here would corrupt memory.
  float* floats(const std::string& name, const Shape& shape) const;
  float* optional_floats(const std::string& name, const Shape& shape) const;
  int64_t* integers(const std::string& name, const Shape& shape) const;
  int8_t* bytes(const std::string& name, const Shape& shape) const;
  uint16_t* bfloat16s(const std::string& name, const Shape& shape) const;
  const bool* optional_flags(const std::string& name, const Shape& shape) const;

  // Calls work(task, scratch) for each task. Tasks write to separate places, so results do not depend on the threads.
  // `operations` is a rough total, which keeps small calls on one thread.
  void parallel(Index tasks, double operations, const std::function<void(Index, Scratch&)>& work) const;

 private:
  const Array& array(const std::string& name) const;
  void* find(const std::string& name, Type type, const Shape& shape) const;
};

// The rows of a batch and their masks. Per-token arrays are [B,T,H,...].
struct Sequences {
  Index batch, length, heads;
  const bool *mask, *reset;

  Sequences(const Call& call, const std::string& name)
      : batch(call.size(name, 0)),
        length(call.size(name, 1)),
        heads(call.size(name, 2)),
        mask(call.optional_flags("mask", {batch, length})),
        reset(call.optional_flags("reset", {batch, length})) {}

  bool is_real(Index row, Index t) const { return !mask || mask[row * length + t]; }
  bool resets(Index row, Index t) const { return reset && reset[row * length + t]; }
  Index token(Index row, Index t, Index head) const { return (row * length + t) * heads + head; }

  // Zeroes one head's part of an optional array [B,T,H,width] at padding.
  void clear_padding(float* array, Index width, Index row, Index head) const {
    for (Index t = 0; array && mask && t < length; ++t) {
      if (!is_real(row, t)) std::fill_n(array + token(row, t, head) * width, width, 0.f);
    }
  }
};

// An element of an optional array.
inline float* offset(float* array, Index at) { return array ? array + at : nullptr; }

void scan(const Call&), scan_backward(const Call&);
void deep(const Call&), deep_backward(const Call&);
void conv(const Call&), conv_backward(const Call&);
void rms_norm(const Call&), rms_norm_backward(const Call&);
void swiglu(const Call&), swiglu_backward(const Call&);
void cross_entropy(const Call&), cross_entropy_backward(const Call&), cross_entropy_in_place(const Call&);
void softmax_summary(const Call&);
void top_k(const Call&);
void transpose_matrix(const Call&);
void window_attention(const Call&), window_attention_backward(const Call&);
void int8_quantise(const Call&), int8_linear(const Call&), int8_linear_transposed(const Call&);
void decode(const Call&), decode_trained(const Call&), few_rows_linear(const Call&);

}  // namespace nestling
