// One register tile for every weight format. An output is always summed input by input within a group, then group
// by group, so its bits do not depend on the rows beside it or on the thread that computes it.
#pragma once

#include <numeric>

#include "matmul.h"

namespace jpt {

// With two vectors a row, 16 registers hold the sums, the weights, one activation and one product. With 32, the totals
// stay in registers too, which is a quarter faster than a taller tile whose totals do not.
constexpr int kTileRows = kPanelVectors == 2 ? 6 : 5;
// The longest run of inputs with one activation scale. 256 would still fit int32; this keeps outliers local.
constexpr Size kMaxGroup = 128;
// With few rows the weights' arrival sets the pace. A processor's own prefetcher follows each page of memory apart, so
// it keeps more lines in flight when they are asked of several pages in turn.
constexpr Size kStreams = 8, kPageBytes = 4096;

using Shorts = Vector<uint16_t, 2 * kLanes>;

// A scheme turns a word of weights into kSteps operands (Expand), each multiplied by one word of activations (Dot).
// Its integer operands exceed the true weights by kOffset. With kFolds of 2, a word and the one half a chunk further on
// share a narrow sum, which is then widened. An operand of one stands for a value of kUnit.
struct Float32 {
  using Activation = float;
  using Sum = Floats;
  static constexpr int kSteps = 1, kOffset = 0, kFolds = 1;
  static constexpr float kUnit = 1;
  static JPT_INLINE Words Expand(Words w, int) { return w; }
  static JPT_INLINE Sum Dot(Sum sum, Words w, Words x) { return MulAdd(Floats(w), Floats(x), sum); }
};

struct Half : Float32 {
  static constexpr int kSteps = 2;
  static JPT_INLINE Words Expand(Words w, int step) { return step ? w & 0xFFFF0000 : w << 16; }
};

// E4M3 spans 18 bits, too many for an int16. With a zero after its sign it is a float16, 256 times smaller.
struct Float8 : Float32 {
  static constexpr int kSteps = 4;
  static constexpr float kUnit = 256;
  static JPT_INLINE Words Expand(Words w, int step) {
    return Words(Vector<int16_t, 2 * kLanes>(step % 2 ? Shorts(w) : Shorts(w) << 8) >> 1) & 0xBF80BF80;
  }
};

// 16-bit activations are finer than bfloat16, and multiply at twice the rate of float32.
struct Int8By16 {
  using Activation = int16_t;
  using Sum = Ints;
  static constexpr int kSteps = 2, kOffset = 128, kFolds = 1;
  static constexpr float kUnit = 1;
  static JPT_INLINE Words Expand(Words w, int step) { return Words(step ? Shorts(w) >> 8 : Shorts(w) & 255); }
  static JPT_INLINE Sum Dot(Sum sum, Words w, Words x) { return DotPairs(sum, w, x); }
};

struct Int4By16 : Int8By16 {
  static constexpr int kSteps = 4, kOffset = 8;
  static JPT_INLINE Words Expand(Words w, int step) { return Words(Shorts(w) >> (step % 2 * 8 + step / 2 * 4) & 15); }
};

// Twice an E2M1 value is an integer.
struct Float4By16 : Int8By16 {
  static constexpr int kSteps = 4, kOffset = 12;
  static constexpr float kUnit = 0.5;
  static constexpr uint8_t kByRank[16] = {12, 0, 4, 6, 8, 9, 10, 11, 12, 13, 14, 15, 16, 18, 20, 24};
  static JPT_INLINE Words Expand(Words w, int step) {
    return Int8By16::Expand(LookUp(kByRank, w >> step / 2 * 4 & 0x0F0F0F0F), step % 2);
  }
};

// Adds each lane's two int16 to `sum`.
JPT_INLINE Ints Widen(Ints sum, Ints pairs) { return DotPairs(sum, Words(pairs), Words{} + 0x00010001); }

struct Int8By8 {
  using Activation = int8_t;
  using Sum = Ints;
  static constexpr int kSteps = 1, kOffset = kQuads == Quads::kSigned ? 0 : 128;
  static constexpr int kFolds = kQuads == Quads::kNarrow ? 2 : 1;
  static constexpr float kUnit = 1;
  static JPT_INLINE Words Expand(Words w, int) { return kOffset ? w : w ^ 0x80808080; }
  static JPT_INLINE Sum Dot(Sum sum, Words w, Words x) { return DotQuads(sum, w, x); }
};

struct Int4By8 : Int8By8 {
  static constexpr int kSteps = 2, kOffset = 8, kFolds = 1;
  static JPT_INLINE Words Expand(Words w, int step) { return w >> (4 * step) & 0x0F0F0F0F; }
};

template <class Scheme>
constexpr bool kQuantized = std::is_same_v<typename Scheme::Sum, Ints>;

template <class Scheme>
constexpr bool kScaled = kQuantized<Scheme> || std::is_same_v<Scheme, Float8>;

// The operand for vector `v` of a panel, from the kPanel words at `words`.
template <class Scheme>
JPT_INLINE Words Operand(const uint32_t* words, int v, int step) {
  if constexpr (std::is_same_v<Scheme, Float8>) {
    return Words(
        FromFloat16(Scheme::Expand(LoadAs<Words>(words + step / 2 * kPanel / 2 + v / 2 * kLanes), step), v % 2));
  } else {
    return Scheme::Expand(LoadAs<Words>(words + v * kLanes), step);
  }
}

// What turns a row's integer sum over a group into a real one: (sum + correction) * scale.
struct Group {
  float scale;
  int32_t correction;
  float total;  // Of the rounded activations, which is what a zero point multiplies.
};

// How the inputs of a product are cut up.
struct Cuts {
  Cuts(const Weights& w)
      : chunks(CeilDiv(w.inputs, kChunk)),
        chunks_per_group(w.format.int8_activations ? 1 : std::gcd(w.format.block, kMaxGroup) / kChunk),
        groups(CeilDiv(chunks, chunks_per_group)),
        groups_per_block(w.format.block ? w.format.block / kChunk / chunks_per_group : groups) {}
  Size chunks, chunks_per_group, groups, groups_per_block;
};

// An int16 holds four products of 255 only if the four activations of either sign add up to at most 128. So a folded
// chunk is scaled by the largest such sum. Beside an outlier, where precision is scarce, that costs next to nothing.
constexpr float kFoldedTop = 126;  // Rounding adds up to half a step to each of the four.

// The bits of the largest magnitude in each lane of a chunk, or of the largest such sum. Comparing bits lets NaN win.
template <class Scheme>
JPT_INLINE Ints LaneMagnitudes(const float* chunk) {
  const auto with_next = [](Floats v) { return v + Floats(Vector<uint64_t, kLanes / 2>(v) >> 32); };
  Ints largest{};
  JPT_UNROLL for (Size i = 0; i < kChunk / 2; i += kLanes) {
    const Floats a = Load(chunk + i), b = Load(chunk + i + kChunk / 2);
    largest = Max(largest, Scheme::kFolds > 1 ? Ints(Abs(with_next(Abs(a) + Abs(b)) + Abs(with_next(a + b))) / 2)
                                              : Max(Ints(Abs(a)), Ints(Abs(b))));
  }
  return largest;
}

// Rounds a chunk, and returns the sum of each lane.
template <class T>
JPT_INLINE Ints RoundChunk(const float* chunk, float inverse, T* out) {
  Words total{};
  JPT_UNROLL for (int i = 0; i < kChunk; i += kLanes) {
    Prefetch(chunk + i, 2 * kLanes * kChunk * sizeof(float));
    const Ints steps = Round(Load(chunk + i) * inverse);
    total += Words(steps);
    if constexpr (sizeof(T) == 2) {
      // Expand yields a word's inputs 0 and 2, then 1 and 3, so swap the middle two of every four.
      const auto fours = Vector<uint64_t, kLanes / 4>(ToShorts(steps));
      const auto difference = (fours ^ fours >> 16) & 0xFFFF0000;
      Store(out + i, fours ^ difference ^ difference << 16);
    } else {
      Store(out + i, ToBytes(steps));
    }
  }
  return Ints(total);
}

// Writes one row of a tile of `rows` rows. A tile is [chunks][rows][kChunk], with Groups of [groups][rows].
template <class Scheme, class T = typename Scheme::Activation>
void PrepareRow(const float* x, const Weights& w, const Cuts& cuts, Size rows, T* out, Group* groups) {
  const Size chunks = cuts.chunks, whole = w.inputs / kChunk, per_group = sizeof(T) == 1 ? 1 : cuts.chunks_per_group;
  float last[kChunk] = {};
  std::copy(x + whole * kChunk, x + w.inputs, last);
  const auto chunk_at = [&](Size chunk) { return chunk < whole ? x + chunk * kChunk : last; };
  if constexpr (!kQuantized<Scheme>) {
    for (Size chunk = 0; chunk < chunks; ++chunk)
      std::memcpy(out + chunk * rows * kChunk, chunk_at(chunk), sizeof last);
  } else {
    const float top = Scheme::kFolds > 1 ? kFoldedTop : w.format.int8_activations ? 127 : 32767;
    // A vector's worth of groups at a time, each in a lane of its own.
    for (Size first = 0; first < cuts.groups; first += kLanes) {
      const Size start = first * per_group, count = std::min<Size>(kLanes, cuts.groups - first);
      Ints found[kLanes];
      for (Size lane = 0, chunk = start; lane < kLanes; ++lane) {
        Ints most{};
        for (const Size end = std::min(chunks, chunk + per_group); chunk < end; ++chunk)
          most = Max(most, LaneMagnitudes<Scheme>(chunk_at(chunk)));
        found[lane] = most;
      }
      const Floats largest = Floats(ReduceEach(found, [](Ints a, Ints b) { return Max(a, b); }));
      const Floats inverses = largest > 1e-30f ? top / largest : Floats{}, scales = largest / top;
      for (Size lane = 0, chunk = start; lane < kLanes; ++lane) {
        Words sum{};
        for (const Size end = std::min(chunks, chunk + per_group); chunk < end; ++chunk)
          sum += Words(RoundChunk(chunk_at(chunk), inverses[lane], out + chunk * rows * kChunk));
        found[lane] = Ints(sum);
      }
      const Words totals = Words(ReduceEach(found, [](Ints a, Ints b) { return Ints(Words(a) + Words(b)); }));
      const Ints corrections = Ints(totals * -Scheme::kOffset);
      const Floats real_totals = ToFloats(Ints(totals)) * scales;
      for (Size lane = 0; lane < count; ++lane)
        groups[(first + lane) * rows] = {scales[lane], corrections[lane], real_totals[lane]};
    }
  }
}

// The bytes that a tile prefetches: `start` past its panel at first, and `step` further for each word.
struct Lookahead {
  Size start, step;
};

// Stands in for prefetching cache line `i` of the `Lines` that follow `address`. Memory is taken a few pages at a time.
// While `address` moves through such a group, the lines come from each of its pages in turn, and so still cover it.
template <Size Lines>
JPT_INLINE void PrefetchAcrossPages(uintptr_t address, Size i) {
  constexpr Size kPages = std::min(Lines, kStreams);
  const uintptr_t along = address % (kPages * kPageBytes);
  Prefetch(reinterpret_cast<const void*>(address - along + along / kPages), i % kPages * kPageBytes + i / kPages * 64);
}

// R rows times one panel.
template <class Scheme, int R>
__attribute__((noinline)) void Tile(const typename Scheme::Activation* x, const Group* groups, const Cuts& cuts,
                                    const Weights& w, Size matrix, Size panel, Lookahead ahead, float* out) {
  using Sum = typename Scheme::Sum;
  constexpr int V = kPanelVectors, F = Scheme::kFolds, kPerWord = 4 / sizeof(*x);
  constexpr int kWords = kChunk / kPerWord / Scheme::kSteps / F, kLines = kWords * F * kPanel * 4 / 64;
  constexpr bool kNarrow = std::is_same_v<Scheme, Int4By8> && kQuads == Quads::kNarrow;
  const Size index = matrix * w.panels + panel;
  const uint32_t* values = w.values + index * w.words * kPanel;
  const Group* const first_groups = groups;
  const auto place = [&](Size block, int v) { return (index * w.blocks + block) * kPanel + v * kLanes; };
  const auto scales = [&](Size block, int v) {
    const Size at = place(block, v);
    if (std::is_same_v<Scheme, Float4By16>) return Floats(Words(LoadInts(w.exponents + at)) << 23 & 0x7F800000);
    return w.scales ? Load(w.scales + at) : Load(w.short_scales + at);
  };
  // One scale for a whole output is applied once, at the end.
  const bool blockwise = kScaled<Scheme> && w.blocks > 1;
  const bool has_zeros = kQuantized<Scheme> && Scheme::kUnit == 1 && w.zeros;
  for (Size line = 0; has_zeros && line < w.blocks * kPanel; line += 64) Prefetch(w.zeros + place(0, 0), line);
  uintptr_t next = reinterpret_cast<uintptr_t>(values) + ahead.start;
  Size block = 0, groups_left = cuts.groups_per_block;
  Floats totals[R][V];
  JPT_UNROLL for (int i = 0; i < R * V; ++i)
    totals[i % R][i / R] = Floats{};
  // Where both do not fit, the totals must give way to the sums. Letting their address escape keeps them in memory.
  constexpr bool kRoomy = R * V * 2 + 4 <= kRegisters;
  if (!kRoomy) asm volatile("" : : "r"(totals) : "memory");

  for (Size chunks_left = cuts.chunks; chunks_left > 0; groups += R) {
    Sum sums[R][V];
    JPT_UNROLL for (int i = 0; i < R * V; ++i)
      sums[i % R][i / R] = Scheme::kOffset && !kNarrow ? Sum(Ints{} + groups[i % R].correction) : Sum{};
    Size chunks = sizeof(*x) == 1 ? 1 : std::min(chunks_left, cuts.chunks_per_group);
    chunks_left -= chunks;
    do {
      JPT_UNROLL for (int word = 0; word < kWords; ++word, values += kPanel) {
        JPT_UNROLL for (int line = word * kLines / kWords; line < (word + 1) * kLines / kWords; ++line)
          PrefetchAcrossPages<kLines>(next, line);
        JPT_UNROLL for (int step = 0; step < Scheme::kSteps; ++step) {
          // Without room to keep the words between steps, have them loaded again.
          if (R * V + 2 * V + 2 > kRegisters) asm volatile("" : "+r"(values));
          Words operands[F][V];
          JPT_UNROLL for (int i = 0; i < F * V; ++i)
            operands[i / V][i % V] = Operand<Scheme>(values + i / V * kWords * kPanel, i % V, step);
          JPT_UNROLL for (int r = 0; r < R; ++r) {
            const auto* inputs = x + r * kChunk + (word * Scheme::kSteps + step) * kPerWord;
            JPT_UNROLL for (int v = 0; v < V; ++v) {
              Sum &sum = sums[r][v], part = F > 1 ? Sum{} : sum;
              JPT_UNROLL for (int f = 0; f < F; ++f)
                part = Scheme::Dot(part, operands[f][v], Words{} + LoadAs<uint32_t>(inputs + f * kChunk / F));
              sum = Pinned(F > 1 ? Sum(Widen(Ints(sum), Ints(part))) : part);
            }
          }
        }
      }
      x += R * kChunk, values += (F - 1) * kWords * kPanel, next += kWords * F * ahead.step;
    } while (--chunks);

    const auto add_to_totals = [&](const auto& factor) __attribute__((always_inline)) {
      JPT_UNROLL for (int r = 0; r < R; ++r) {
        JPT_UNROLL for (int v = 0; v < V; ++v) {
          if constexpr (kQuantized<Scheme>) {
            const Ints sum = kNarrow ? Widen(Ints{} + groups[r].correction, sums[r][v]) : sums[r][v];
            totals[r][v] = MulAdd(ToFloats(sum), factor(r, v), totals[r][v]);
          } else if constexpr (kScaled<Scheme>) {
            totals[r][v] = MulAdd(sums[r][v], factor(r, v), totals[r][v]);
          } else {
            totals[r][v] += sums[r][v];
          }
          if (kRoomy) totals[r][v] = Pinned(totals[r][v]);
        }
      }
    };
    if (blockwise) {
      Floats of_block[V];
      JPT_UNROLL for (int v = 0; v < V; ++v)
        of_block[v] = scales(block, v);
      add_to_totals([&](int r, int v) { return kQuantized<Scheme> ? of_block[v] * groups[r].scale : of_block[v]; });
      if (--groups_left == 0) ++block, groups_left = cuts.groups_per_block;
    } else {
      add_to_totals([&](int r, int) { return Splat(kQuantized<Scheme> ? groups[r].scale : 1); });
    }
  }

  // Zero points have a pass of their own, so that the loop above is the same without them.
  groups = first_groups;
  for (block = 0; has_zeros && block < w.blocks; ++block) {
    float by_row[R] = {};
    const Group* const end = first_groups + R * std::min((block + 1) * cuts.groups_per_block, cuts.groups);
    for (; groups < end; groups += R) {
      JPT_UNROLL for (int r = 0; r < R; ++r)
        by_row[r] -= groups[r].total;
    }
    JPT_UNROLL for (int v = 0; v < V; ++v) {
      const Floats zero = Load(w.zeros + place(block, v)) * (blockwise ? scales(block, v) : Splat(1));
      JPT_UNROLL for (int r = 0; r < R; ++r)
        totals[r][v] = MulAdd(zero, Splat(by_row[r]), totals[r][v]);
    }
  }

  JPT_UNROLL for (int v = 0; v < V; ++v) {
    const Size column = panel * kPanel + v * kLanes, count = w.outputs - column;
    if (count <= 0) break;
    const Floats bias = w.bias ? Load(w.bias + matrix * w.outputs + column, count) : Floats{};
    const Floats scale = (kScaled<Scheme> && !blockwise ? scales(0, v) : Splat(1)) * Scheme::kUnit;
    JPT_UNROLL for (int r = 0; r < R; ++r)
      Store(out + r * w.outputs + column, MulAdd(totals[r][v], scale, bias), count);
  }
}

}  // namespace jpt
