// What the kernels over one row of the vocabulary share. Each runs on one thread, with the row in its cache.
#pragma once

#include "simd.h"

namespace jpt {

constexpr Size kRun = 32;  // Elements that share one branch: as many as a mask word has bits.
constexpr Size kRunVectors = kRun / kLanes;
constexpr Size kVocabBlock = 256;  // Sums stay in float only this long, so a large term cannot swallow the tail.
constexpr float kNotAKey = std::numeric_limits<float>::quiet_NaN();  // Fails every comparison.

// Calls f(start, pointer to kRun elements) over [begin, end); the last run is padded with `fill`.
template <class F>
JPT_INLINE void ForRuns(const float* x, Size begin, Size end, float fill, const F& f) {
  float padded[kRun];
  for (Size start = begin; start < end; start += kRun) {
    const float* run = x + start;
    if (__builtin_expect(end - start < kRun, 0)) {
      std::fill(std::copy(run, x + end, padded), padded + kRun, fill);
      run = padded;
    }
    f(start, run);
  }
}

// Calls f(index) in order for each element for which the vector predicate holds, until f returns false.
template <class Predicate, class F>
JPT_INLINE void ForMatches(const float* x, Size size, const Predicate& matches, const F& f) {
  const Words lane_bits = (Words{} + 1) << Words(Iota());
  bool more = true;
  for (Size block = 0; block < size && more; block += kVocabBlock) {
    ForRuns(x, block, std::min(size, block + kVocabBlock), kNotAKey, [&](Size start, const float* run) {
      Words bits{};
      JPT_UNROLL for (int v = 0; v < kRunVectors; ++v) {
        bits |= Words(matches(Load(run + v * kLanes))) & lane_bits << v * kLanes;
      }
      for (uint32_t left = SumOf(bits); left && more; left &= left - 1) more = f(start + __builtin_ctz(left));
    });
  }
}

// Keys with weights, or with a weight of 1 each if `weights` is null. Weights are padded to whole runs.
struct Weighted {
  const float* keys;
  const float* weights;
  Size size;
  float low, high;  // The least and greatest keys that count.
};

struct Cut {
  float key;
  double above;  // The weight of the keys that are greater.
};

// The items with keys from `low` up to but excluding `limit`, which may be kNotAKey. Uses buffers 2 and 3.
Weighted Pack(const Weighted& items, float low, float limit);

// The greatest key at which the weight of it and all greater keys reaches `goal`; the least key if none does.
Cut FindCut(Weighted items, double goal);

// This thread's working memory of that number, 0 to 3. A fresh allocation would be page faults on every call.
float* RowBuffer(int number, Size size);

}  // namespace jpt
