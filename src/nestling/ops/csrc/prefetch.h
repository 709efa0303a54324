// Memory that a thread will need soon. Its matrix products fetch it bit by bit, which hides the wait behind arithmetic.
// The hardware cannot see the pattern: in [B,T,H,D] arrays, a head's tokens lie pages apart.
#pragma once

#include <algorithm>

#include "simd.h"

namespace nestling {

class Prefetcher {
 public:
  static Prefetcher& of_this_thread() {
    thread_local Prefetcher prefetcher;
    return prefetcher;
  }

  // When too many rows wait, the oldest are forgotten.
  void want(const float* row, Index n) {
    rows_[end_++ % kRows] = {row, n};
    if (end_ - next_ > kRows) ++next_;
  }

  // Fetches as much as this many multiplications take to hide.
  void advance(Index multiplications) {
    for (Index budget = multiplications / kMultiplicationsPerFloat; budget > 0 && next_ != end_;) {
      Row& row = rows_[next_ % kRows];
      const Index n = std::min(row.n, (budget + kLineFloats - 1) / kLineFloats * kLineFloats);
      prefetch_row(row.data, n);
      row = {row.data + n, row.n - n}, budget -= std::max(n, kLineFloats);
      if (row.n == 0) ++next_;
    }
  }

 private:
  static constexpr size_t kRows = 512;
  static constexpr Index kMultiplicationsPerFloat = 70;

  struct Row {
    const float* data;
    Index n;
  };
  Row rows_[kRows];
  size_t next_, end_;  // Zero at first, as all thread-local storage is
};

}  // namespace nestling
