// Finds a threshold without sorting: vector passes narrow a range of keys, and what is left in it is packed together.
#include <cfloat>
#include <utility>
#include <vector>

#include "vocab.h"

namespace jpt {
namespace {

constexpr int kPivots = 3;      // Their sums and counts fill the registers of AVX2.
constexpr int kPackRatio = 48;  // Packing costs about two passes, so it waits until this many to one can go.
constexpr int kMostPasses = 5;  // Ties never leave the range; packing finds them out.
constexpr Size kFew = 16;       // Sorted outright.

struct Tally {
  double weight[kPivots];
  Size count[kPivots];
};

// For each pivot, the keys that are at least as great.
template <bool kWeighted>
Tally TallyAbove(const Weighted& items, const float (&pivots)[kPivots]) {
  Ints counts[kPivots] = {};
  Floats totals[kPivots] = {};
  for (Size block = 0; block < items.size; block += kVocabBlock) {
    Floats sums[kPivots] = {};
    ForRuns(items.keys, block, std::min(items.size, block + kVocabBlock), kNotAKey, [&](Size start, const float* run) {
      JPT_UNROLL for (int v = 0; v < kRunVectors; ++v) {
        const Floats keys = Load(run + v * kLanes);
        JPT_UNROLL for (int p = 0; p < kPivots; ++p) {
          const Ints reached = keys >= pivots[p];
          counts[p] -= reached;
          if constexpr (kWeighted) sums[p] += Floats(reached & Ints(Load(items.weights + start + v * kLanes)));
        }
      }
    });
    JPT_UNROLL for (int p = 0; p < kPivots; ++p) totals[p] += sums[p];
  }
  Tally tally;
  for (int p = 0; p < kPivots; ++p) {
    tally.count[p] = SumOf(counts[p]);
    tally.weight[p] = kWeighted ? double(SumOf(totals[p])) : double(tally.count[p]);
  }
  return tally;
}

Cut CutFew(const Weighted& items, double above, double goal) {
  std::pair<float, float> sorted[kFew];
  for (Size i = 0; i < items.size; ++i) {
    Size place = i;
    for (; place > 0 && sorted[place - 1].first < items.keys[i]; --place) sorted[place] = sorted[place - 1];
    sorted[place] = {items.keys[i], items.weights ? items.weights[i] : 1.0f};
  }
  Cut cut{sorted[0].first, above};
  for (Size i = 0; i < items.size; ++i) {
    if (sorted[i].first < cut.key) cut = {sorted[i].first, above};
    above += sorted[i].second;
    if (above >= goal) break;
  }
  return cut;
}

}  // namespace

// The items may be in these buffers already, as an element only ever moves towards the front.
Weighted Pack(const Weighted& items, float low, float limit) {
  float* keys = RowBuffer(2, items.size);
  float* weights = items.weights ? RowBuffer(3, items.size) : nullptr;
  Weighted packed{keys, weights, 0, kInfinity, -kInfinity};
  const auto inside = [=](Floats x) { return (x >= low) & ~(x >= limit); };
  ForMatches(items.keys, items.size, inside, [&](Size index) {
    const float key = items.keys[index];
    if (weights) weights[packed.size] = items.weights[index];
    keys[packed.size++] = key;
    packed.low = Min(packed.low, key);
    packed.high = Max(packed.high, key);
    return true;
  });
  return packed;
}

Cut FindCut(Weighted items, double goal) {
  goal = std::max(goal, DBL_MIN);  // Some weight is always kept.
  double dropped = 0;              // The weight of greater keys that packing has left behind.
  while (items.low < items.high) {
    float low = items.low, high = items.high, limit = kNotAKey;
    double above = 0;
    Size from_low = items.size, from_limit = 0;
    for (int pass = 0; pass < kMostPasses && (from_low - from_limit) * kPackRatio > items.size; ++pass) {
      const double first = Max(low, -FLT_MAX), width = Min(high, FLT_MAX) - first;
      float pivots[kPivots];
      for (int p = 0; p < kPivots; ++p) pivots[p] = Min(high, Max(low, float(first + width * (p + 1) / (kPivots + 1))));
      if (pivots[kPivots - 1] <= low) pivots[kPivots - 1] = high;  // So even neighbouring floats are parted.
      const Tally tally = items.weights ? TallyAbove<true>(items, pivots) : TallyAbove<false>(items, pivots);
      int p = kPivots - 1;
      for (; p >= 0 && dropped + tally.weight[p] < goal; --p) {
        high = limit = pivots[p], above = tally.weight[p], from_limit = tally.count[p];
      }
      if (p >= 0) low = pivots[p], from_low = tally.count[p];
    }
    items = Pack(items, low, limit);
    if (items.size == 0) return {low, dropped};  // Rounding left the total short of the goal.
    dropped += above;
    if (items.size <= kFew) return CutFew(items, dropped, goal);
  }
  return {items.low, dropped};
}

float* RowBuffer(int number, Size size) {
  thread_local std::vector<float> buffers[4];
  std::vector<float>& buffer = buffers[number];
  const size_t needed = RoundUp(size, kRun) + 16;  // 16 floats of slack, to start on a cache line.
  if (buffer.size() < needed) buffer.resize(needed);
  return buffer.data() + (-reinterpret_cast<uintptr_t>(buffer.data()) % 64) / sizeof(float);
}

}  // namespace jpt
