// The largest values of each row, for rows that are far longer than the number wanted.
#include <limits>

#include "call.h"

namespace nestling {
namespace {

constexpr Index kParts = 64;
constexpr Index kGroupsAValue = 16;  // More groups give a tighter bound, but take longer to rank.
constexpr float kLowest = -std::numeric_limits<float>::infinity();

struct Found {
  float value;
  Index column;

  // Of equal values, the first column wins.
  bool operator<(const Found& other) const {
    return value != other.value ? value > other.value : column < other.column;
  }
};

// Column j belongs to group j % groups.
void find_maxima(const float* row, Index width, Index groups, float* maxima) {
  std::fill_n(maxima, groups, kLowest);
  for (Index first = 0; first < width; first += groups) {
    const Index count = std::min(groups, width - first);
    Index j = 0;
    for (; j + kLanes <= count; j += kLanes) store(maxima + j, max(load(row + first + j), load(maxima + j)));
    for (; j < count; ++j) maxima[j] = std::max(maxima[j], row[first + j]);
  }
}

// A bound that at least `count` of the n values reach. Halving the range costs less than ranking them.
float find_bound(const float* values, Index n, Index count) {
  float low = *std::min_element(values, values + n);
  float high = *std::max_element(values, values + n);
  for (int halving = 0; halving < 12; ++halving) {
    const float middle = low / 2 + high / 2;
    int reaching = 0;
    for (Index j = 0; j < n; ++j) reaching += values[j] >= middle;
    (reaching >= count ? low : high) = middle;
  }
  return low;
}

// Writes the values that reach `bound` from `found` on, and returns their end. A NaN counts as the lowest value.
Found* collect(const float* row, Index width, const float* maxima, Index groups, float bound, Found* found) {
  for (Index group = 0; group < groups; ++group) {
    if (maxima[group] < bound) continue;
    for (Index j = group; j < width; j += groups) {
      const float value = std::max(kLowest, row[j]);
      if (value >= bound) *found++ = {value, j};
    }
  }
  return found;
}

}  // namespace

void top_k(const Call& call) {
  const Index rows = call.size("x", 0);
  const Index width = call.size("x", 1);
  const Index count = call.size("values", 1);
  if (count > width) throw std::invalid_argument("the rows have too few values");
  const float* x = call.floats("x", {rows, width});
  float* values = call.floats("values", {rows, count});
  int64_t* columns = call.integers("columns", {rows, count});
  const Index groups = std::min(width, kGroupsAValue * count);
  const Index parts = std::min(kParts, rows);

  call.parallel(parts, 20.0 * rows * width, [&](Index part, Scratch& scratch) {
    float* maxima = scratch.take(groups);
    Found* found = scratch.take_as<Found>(width);
    for (Index row = rows * part / parts; row < rows * (part + 1) / parts; ++row) {
      const float* own = x + row * width;
      find_maxima(own, width, groups, maxima);
      Found* end = collect(own, width, maxima, groups, find_bound(maxima, groups, count), found);
      // On NEON a NaN spreads to its group's maximum, and can spoil the bound.
      if (end - found < count) end = collect(own, width, maxima, groups, kLowest, found);
      std::sort(found, end);
      for (Index place = 0; place < count; ++place) {
        values[row * count + place] = own[found[place].column];
        columns[row * count + place] = found[place].column;
      }
    }
  });
}

}  // namespace nestling
