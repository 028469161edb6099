// One register tile for every weight format. An output is always summed input by input within a group, then group
// by group, so its bits do not depend on the rows beside it or on the thread that computes it.
#pragma once

#include <numeric>

#include "matmul.h"

namespace jpt {

// With two vectors a row, this leaves just the registers for the weights, one activation and one product.
constexpr int kTileRows = kRegisters == 16 ? 6 : kPanelVectors == 2 ? 8 : 5;
// The longest run of inputs with one activation scale. 256 would still fit int32; this keeps outliers local.
constexpr Size kMaxGroup = 128;
constexpr Size kPrefetchBytes = 1024;

using Shorts = Vector<uint16_t, 2 * kLanes>;

// A scheme turns a word of weights into kSteps operands (Expand), each multiplied by one word of activations (Dot).
// Its integer operands exceed the true weights by kOffset. With kFolds of 2, a word and the one half a chunk further on
// share a narrow sum, which is then widened.
struct Float32 {
  using Activation = float;
  using Sum = Floats;
  static constexpr int kSteps = 1, kOffset = 0, kFolds = 1;
  static JPT_INLINE Words Expand(Words w, int) { return w; }
  static JPT_INLINE Sum Dot(Sum sum, Words w, Words x) { return MulAdd(Floats(w), Floats(x), sum); }
};

struct Half : Float32 {
  static constexpr int kSteps = 2;
  static JPT_INLINE Words Expand(Words w, int step) { return step ? w & 0xFFFF0000 : w << 16; }
};

// 16-bit activations are finer than bfloat16, and multiply at twice the rate of float32.
struct Int8By16 {
  using Activation = int16_t;
  using Sum = Ints;
  static constexpr int kSteps = 2, kOffset = 128, kFolds = 1;
  static JPT_INLINE Words Expand(Words w, int step) { return Words(step ? Shorts(w) >> 8 : Shorts(w) & 255); }
  static JPT_INLINE Sum Dot(Sum sum, Words w, Words x) { return DotPairs(sum, w, x); }
};

struct Int4By16 : Int8By16 {
  static constexpr int kSteps = 4, kOffset = 8;
  static JPT_INLINE Words Expand(Words w, int step) { return Words(Shorts(w) >> (step % 2 * 8 + step / 2 * 4) & 15); }
};

// Adds each lane's two int16 to `sum`.
JPT_INLINE Ints Widen(Ints sum, Ints pairs) { return DotPairs(sum, Words(pairs), Words{} + 0x00010001); }

struct Int8By8 {
  using Activation = int8_t;
  using Sum = Ints;
  static constexpr int kSteps = 1, kOffset = kQuads == Quads::kSigned ? 0 : 128;
  static constexpr int kFolds = kQuads == Quads::kNarrow ? 2 : 1;
  static JPT_INLINE Words Expand(Words w, int) { return kOffset ? w : w ^ 0x80808080; }
  static JPT_INLINE Sum Dot(Sum sum, Words w, Words x) { return DotQuads(sum, w, x); }
};

struct Int4By8 : Int8By8 {
  static constexpr int kSteps = 2, kOffset = 8, kFolds = 1;
  static JPT_INLINE Words Expand(Words w, int step) { return w >> (4 * step) & 0x0F0F0F0F; }
};

template <class Scheme>
constexpr bool kQuantized = std::is_same_v<typename Scheme::Sum, Ints>;

// What turns a row's integer sum over a group into a real one: (sum + correction) * scale.
struct Group {
  float scale;
  int32_t correction;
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

inline float FoldedMagnitude(const float* x, Size count) {
  const auto load = [&](Size i) { return i < count ? Load(x + i, count - i) : Floats{}; };
  const auto with_next = [](Floats v) { return v + Floats(Vector<uint64_t, kLanes / 2>(v) >> 32); };
  Ints largest{};
  JPT_UNROLL for (Size i = 0; i < kChunk / 2; i += kLanes) {
    const Floats a = load(i), b = load(i + kChunk / 2);
    largest = Max(largest, Ints(Abs(with_next(Abs(a) + Abs(b)) + Abs(with_next(a + b)))));
  }
  const int32_t bits = MaxOf(largest);
  return LoadAs<float>(&bits) / 2;
}

// Writes one row of a tile of `rows` rows. A tile is [chunks][rows][kChunk], with Groups of [groups][rows].
template <class Scheme, class T = typename Scheme::Activation>
void PrepareRow(const float* x, const Weights& w, const Cuts& cuts, Size rows, T* out, Group* groups) {
  const float top = Scheme::kFolds > 1 ? kFoldedTop : w.format.int8_activations ? 127 : 32767;
  const Size inputs = w.inputs, group_size = cuts.chunks_per_group * kChunk;
  for (Size start = 0; start < inputs; start += group_size, groups += rows) {
    const Size end = std::min(inputs, start + group_size);
    const float largest = Scheme::kFolds > 1   ? FoldedMagnitude(x + start, end - start)
                          : kQuantized<Scheme> ? Magnitude(x + start, end - start)
                                               : 0;
    const float inverse = largest > 1e-30f ? top / largest : 0;
    Words total{};
    for (Size chunk = start; chunk < end; chunk += kChunk, out += rows * kChunk) {
      JPT_UNROLL for (int i = 0; i < kChunk; i += kLanes) {
        const Floats values = chunk + i < end ? Load(x + chunk + i, end - chunk - i) : Floats{};
        if constexpr (kQuantized<Scheme>) {
          const Ints steps = Round(values * inverse);
          total += Words(steps);
          const auto shorts = __builtin_convertvector(steps, Vector<int16_t>);
          if constexpr (sizeof(T) == 2) {
            // Expand yields a word's inputs 0 and 2, then 1 and 3, so swap the middle two of every four.
            const auto fours = Vector<uint64_t, kLanes / 4>(shorts);
            const auto difference = (fours ^ fours >> 16) & 0xFFFF0000;
            Store(out + i, fours ^ difference ^ difference << 16);
          } else {
            Store(out + i, __builtin_convertvector(shorts, Vector<int8_t>));
          }
        } else {
          Store(out + i, values);
        }
      }
    }
    *groups = {largest / top, Scheme::kOffset ? int32_t(SumOf(total) * -Scheme::kOffset) : 0};
  }
}

// The bytes that a tile prefetches: `start` past its panel at first, and `step` further for each word.
struct Lookahead {
  Size start, step;
};

// R rows times P panels, `stride` panels apart.
template <class Scheme, int R, int P>
__attribute__((noinline)) void Tile(const typename Scheme::Activation* x, const Group* groups, const Cuts& cuts,
                                    const Weights& w, Size matrix, Size panel, Size stride, Lookahead ahead,
                                    float* out) {
  using Sum = typename Scheme::Sum;
  constexpr int V = kPanelVectors, F = Scheme::kFolds, kPerWord = 4 / sizeof(*x);
  constexpr int kWords = kChunk / kPerWord / Scheme::kSteps / F;
  constexpr bool kNarrow = std::is_same_v<Scheme, Int4By8> && kQuads == Quads::kNarrow;
  const Size index = matrix * w.panels + panel, values_stride = stride * w.words * kPanel;
  const uint32_t* values = w.values + index * w.words * kPanel;
  const uint32_t* const first = values;
  Size next = ahead.start, next_scale = index * w.blocks * kPanel, groups_left = 0;
  Floats totals[R][P * V], scales[P * V];
  JPT_UNROLL for (int i = 0; i < R * P * V; ++i)
    totals[i % R][i / R] = scales[i / R] = Floats{};
  // Where both do not fit, the totals must give way to the sums. Letting their address escape keeps them in memory.
  if (R * P * V * 2 + 4 > kRegisters) asm volatile("" : : "r"(totals), "r"(scales) : "memory");

  for (Size chunks_left = cuts.chunks; chunks_left > 0; groups += R) {
    Sum sums[R][P * V];
    JPT_UNROLL for (int i = 0; i < R * P * V; ++i)
      sums[i % R][i / R] = Sum{};
    Size chunks = sizeof(*x) == 1 ? 1 : std::min(chunks_left, cuts.chunks_per_group);
    chunks_left -= chunks;
    do {
      JPT_UNROLL for (int word = 0; word < kWords; ++word, values += kPanel, next += F * ahead.step) {
        JPT_UNROLL for (int p = 0; p < P; ++p) {
          JPT_UNROLL for (Size line = 0; line < F * kPanel * 4; line += 64) {
            P > 1 ? Prefetch(values + p * values_stride, kPrefetchBytes + (F - 1) * word * kPanel * 4 + line)
                  : Prefetch(first, next + line);
          }
          JPT_UNROLL for (int step = 0; step < Scheme::kSteps; ++step) {
            // Without room to keep the words between steps, have them loaded again.
            if (R * P * V + 2 * V + 2 > kRegisters) asm volatile("" : "+r"(values));
            Words operands[F][V];
            JPT_UNROLL for (int i = 0; i < F * V; ++i) {
              const uint32_t* from = values + p * values_stride + i / V * kWords * kPanel + i % V * kLanes;
              operands[i / V][i % V] = Scheme::Expand(LoadAs<Words>(from), step);
            }
            JPT_UNROLL for (int r = 0; r < R; ++r) {
              const auto* inputs = x + r * kChunk + (word * Scheme::kSteps + step) * kPerWord;
              JPT_UNROLL for (int v = 0; v < V; ++v) {
                Sum &sum = sums[r][p * V + v], part = F > 1 ? Sum{} : sum;
                JPT_UNROLL for (int f = 0; f < F; ++f)
                  part = Scheme::Dot(part, operands[f][v], Words{} + LoadAs<uint32_t>(inputs + f * kChunk / F));
                sum = F > 1 ? Sum(Widen(Ints(sum), Ints(part))) : part;
                Pin(sum);
              }
            }
          }
        }
      }
      x += R * kChunk, values += (F - 1) * kWords * kPanel;
    } while (--chunks);

    if (kQuantized<Scheme> && groups_left-- == 0) {
      JPT_UNROLL for (int v = 0; v < P * V; ++v) {
        const Size at = next_scale + v / V * stride * w.blocks * kPanel + v % V * kLanes;
        scales[v] = w.scales ? Load(w.scales + at) : Load(w.short_scales + at);
      }
      next_scale += kPanel, groups_left = cuts.groups_per_block - 1;
    }
    JPT_UNROLL for (int r = 0; r < R; ++r) {
      JPT_UNROLL for (int v = 0; v < P * V; ++v) {
        if constexpr (kQuantized<Scheme>) {
          Ints sum = kNarrow ? Widen(Ints{}, sums[r][v]) : sums[r][v];
          if (Scheme::kOffset) sum += groups[r].correction;
          totals[r][v] = MulAdd(ToFloats(sum), scales[v] * groups[r].scale, totals[r][v]);
        } else {
          totals[r][v] += sums[r][v];
        }
      }
    }
  }

  JPT_UNROLL for (int v = 0; v < P * V; ++v) {
    const Size column = (panel + v / V * stride) * kPanel + v % V * kLanes, count = w.outputs - column;
    if (count <= 0) break;
    const Floats bias = w.bias ? Load(w.bias + matrix * w.outputs + column, count) : Floats{};
    JPT_UNROLL for (int r = 0; r < R; ++r)
      Store(out + r * w.outputs + column, totals[r][v] + bias, count);
  }
}

}  // namespace jpt
