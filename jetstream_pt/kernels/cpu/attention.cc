// Rotation, the KV write and paged attention.
//
// The pool is [pages][kv heads][tiles][2][kTile * depth], where depth is the head size padded to whole tiles. A
// tile's keys are [depth][kTile] and its values [kTile][depth], so that neither product sums across lanes. For that
// reason a latent vector, which is both key and value, is held in both places. Where the pool's type has a dot
// product, the rows of both are interleaved in pairs, so that a lane holds two terms of one sum.
//
// An int16 pool holds bfloat16 values as whole multiples of a power of two, one for each vector. Queries and the
// softmax's weights are then rounded to int16 as well, and both products run at twice the rate of float32.
//
// A context is cut into segments at fixed positions. Each gets a softmax of its own, and they are folded together
// in order. Nothing in that depends on the other queries, on the pages or on which thread took which segment.
#include <vector>

#include "simd.h"
#include "threads.h"

namespace jpt {
namespace {

constexpr Size kTile = 16;
constexpr Size kSegment = 256;
// Queries that share one pass over a segment. Their scores should fit the L1 cache beside a tile.
constexpr Size kBundleRows = 24;
constexpr int kSums = kRegisters * 3 / 4;  // Registers given to sums.
constexpr int kMaxRows = 6;
constexpr int kMaxTiles = kLanes == 16 ? 4 : 2;  // Of keys that are scored at once.
constexpr Size kLookahead = 4;                   // Tiles between the one that is prefetched and the one that is read.
constexpr double kLog2E = 1.4426950408889634;    // Scores are kept in base 2.
constexpr int kTileVectors = kTile / kLanes;
// An int16 pool's elements are below 2^kPoolBits. What multiplies them, a query or a segment's weights, is called their
// factors. Those are scaled until their magnitudes add up to at most kFactorSum, so that no sum overflows an int32.
constexpr int kPoolBits = 14;
constexpr Size kMaxHeadDim = 4096;
constexpr float kFactorSum = (1 << (31 - kPoolBits)) - kMaxHeadDim;  // Rounding can add to each factor.

// The power of two with which a vector is held in an int16 pool; NaN if the vector is not finite. _to_steps in
// backend.py must choose the same.
JPT_INLINE float PoolStep(float largest) {
  constexpr uint32_t kLeast = 32, kNotFinite = 255;  // Biased exponents. The least keeps the step a normal number.
  const uint32_t exponent = std::max(uint32_t(ToBFloat16(largest)) >> 7, kLeast);
  const uint32_t bits = (exponent + 1 - kPoolBits) << 23;
  return exponent < kNotFinite ? LoadAs<float>(&bits) : std::numeric_limits<float>::quiet_NaN();
}

// How large some factors are, and so the step with which they can be rounded to int16.
struct Extent {
  Floats largest{}, total{};
  JPT_INLINE void Add(Floats magnitudes) { largest = Max(largest, magnitudes), total += magnitudes; }
  JPT_INLINE float Step() const { return Max(MaxOf(largest) * (1.0f / INT16_MAX), SumOf(total) * (1 / kFactorSum)); }
};

// Rounds the floats [begin, end) of a row to int16, which it packs at the same indices.
JPT_INLINE void RoundFactors(float* row, Size begin, Size end, float step) {
  const float inverse = step > 1e-37f ? 1 / step : 0;
  for (Size i = begin; i < end; i += kLanes) Store(row + i / 2, ToShorts(Round(Load(row + i) * inverse)));
}

// Queries of one span that read one KV head. Row i is token i / group, and that head's query i % group.
struct Bundle {
  Size span, kv_head, first_row, rows;
  Size oldest, newest;  // The positions that any of them sees.
  Size first_segment() const { return oldest / kSegment; }
  Size segments() const { return newest / kSegment + 1 - first_segment(); }
};

template <class T>
class Attention {
 public:
  explicit Attention(const Call& call)
      : head_dim_(call.Integer(0, "the head size", 1, kMaxHeadDim)),
        depth_(RoundUp(head_dim_, kTile)),
        pages_(call.Integer(1, "the number of pages", 1, INT32_MAX)),
        window_(call.Integer(2, "the window", 1, INT32_MAX)),
        scale_(call.Number(3) * kLog2E),
        cap_(call.Number(4) * kLog2E),
        chunked_(call.Number(5) != 0),
        latent_(call.Number(6) != 0),
        pool_(call.Output<T>(1, {kAny, kAny, kAny, 2, kTile * depth_})),
        kv_heads_(InRange("the number of KV heads", pool_.shape[1], 1, INT32_MAX)),
        page_tiles_(InRange("the tiles in a page", pool_.shape[2], 1, INT32_MAX)),
        q_(call.Input<float>(0, {kAny, kAny})),
        k_(call.Input<float>(1, {q_.shape[0], kv_heads_ * head_dim_})),
        v_(call.Input<float>(2, {q_.shape[0], kv_heads_ * head_dim_})),
        rotation_(call.Input<float>(3, {q_.shape[0], kAny})),
        destinations_(call.Input<int32_t>(4, {q_.shape[0]})),
        lengths_(call.Input<int32_t>(6, {kAny})),
        starts_(call.Input<int32_t>(5, {lengths_.shape[0] + 1})),
        table_(call.Input<int32_t>(7, {lengths_.shape[0], kAny})),
        spans_(InRange("the number of spans", call.Input<int32_t>(8, {1})[0], 0, lengths_.shape[0])),
        first_page_(call.Scalar(9, "the layer's first page", 0, pool_.shape[0] - pages_)),
        group_(q_.shape[1] / k_.shape[1]),
        out_(call.Output<float>(0, {q_.shape[0], q_.shape[1]})) {
    if (!group_ || q_.shape[1] % k_.shape[1])
      Fail("queries of width %d do not fit keys of %d", int(q_.shape[1]), int(k_.shape[1]));
    InRange("the rotation's width", rotation_.shape[1], 0, head_dim_);
    if (call.Input<float>(10, {kAny}).shape[0]) sinks_ = call.Input<float>(10, {kv_heads_ * group_}).data;
    if (kQuantized) scales_ = call.Output<float>(2, {pool_.shape[0], kv_heads_, page_tiles_, 2, kTile}).data;
  }

  void Run() {
    const std::vector<Bundle> bundles = CheckAndBundle();
    ParallelFor(starts_[spans_], kTile, [&](Size begin, Size end) { Write(begin, end); });
    Size pieces = 0;
    for (const Bundle& bundle : bundles) pieces += bundle.segments();
    // With few bundles, as when one stream decodes, the threads share out segments instead.
    const Size count = bundles.size();
    count<4 * ThreadCount() && pieces> count ? RunBySegment(bundles) : RunByBundle(bundles);
  }

 private:
  static constexpr bool kQuantized = std::is_integral_v<T>;
  // Whether queries and weights are rounded to bfloat16 too. They are then packed at the start of their float rows.
  static constexpr bool kHalves = std::is_same_v<T, BFloat16> && kDotsHalves;
  static constexpr bool kShorts = std::is_same_v<T, int16_t>;  // Likewise, to int16.
  static constexpr int kPair = kHalves || kShorts ? 2 : 1;
  using Sum = std::conditional_t<kShorts, Ints, Floats>;
  static constexpr uint32_t kBoth = 0xFFFFFFFF;

  // The tiles [first, first + count) of a segment, and the order in which memory is read for them: their keys, their
  // values, and the first keys of the next segment. Pages lie anywhere, so the processor cannot guess that order.
  struct Route {
    Size base, first, count, tiles[kSegment / kTile];
    // Of a pool of integers. A token that the bundle does not see may be unwritten memory, so its value's scale is
    // zero.
    alignas(64) float key_scales[kSegment], value_scales[kSegment];
    const T* reads[2 * kSegment / kTile + kLookahead];
    const T* AfterKeys(Size tile) const { return reads[tile - first + kLookahead]; }
    const T* AfterValues(Size tile) const { return AfterKeys(count + tile); }
  };

  // A softmax over some keys, for one query: `depth` weighted sums, then the top score, the total weight and
  // the step of int16 weights.
  Size PartSize() const { return depth_ + kTile; }
  // Where an int16 query's step is kept: in the half of its row that packing leaves free.
  Size QueryStep() const { return depth_ - 1; }
  Size Position(const Bundle& b, Size row) const {
    return lengths_[b.span] - starts_[b.span + 1] + (b.first_row + row) / group_;
  }
  Size Oldest(Size position) const {
    return chunked_ ? position - position % window_ : std::max<Size>(0, position - window_ + 1);
  }
  Size Offset(const Bundle& b, Size row) const {
    row += b.first_row;
    return row / group_ * q_.shape[1] + (b.kv_head * group_ + row % group_) * head_dim_;
  }
  Size TileIndex(Size page, Size kv_head, Size tile) const {
    return ((first_page_ + page) * kv_heads_ + kv_head) * page_tiles_ + tile;
  }
  T* Keys(Size tile) const { return &pool_[2 * tile * kTile * depth_]; }
  T* Values(Size tile) const { return Keys(tile) + kTile * depth_; }

  std::vector<Bundle> CheckAndBundle() const {
    const Size page_size = page_tiles_ * kTile;
    std::vector<Bundle> bundles;
    InRange("the first span's start", starts_[0], 0, 0);
    for (Size span = 0; span < spans_; ++span) {
      const Size start = starts_[span], end = InRange("a span's end", starts_[span + 1], start, q_.shape[0]);
      if (start == end) continue;
      const Size length = InRange("a span's context", lengths_[span], end - start, table_.shape[1] * page_size);
      for (Size i = Oldest(length - (end - start)) / page_size; i < CeilDiv(length, page_size); ++i) {
        InRange("a page", table_.Row(span)[i], 0, pages_ - 1);
      }
      for (Size i = start; i < end; ++i) InRange("a destination", destinations_[i], 0, pages_ * page_size - 1);
      for (Size kv_head = 0; kv_head < kv_heads_; ++kv_head) {
        for (Size row = start * group_; row < end * group_; row += kBundleRows) {
          Bundle b{span, kv_head, row, std::min(kBundleRows, end * group_ - row), 0, 0};
          b.oldest = Oldest(Position(b, 0)), b.newest = Position(b, b.rows - 1);
          bundles.push_back(b);
        }
      }
    }
    return bundles;
  }

  void Rotate(const float* x, Size token, float* out) const {
    const Size half = rotation_.shape[1] / 2;
    const float* table = rotation_.Row(token);
    for (Size i = 0; i < half; i += kLanes) {
      const Size n = half - i;
      const Floats a = Load(x + i, n), b = Load(x + half + i, n), cos = Load(table + i, n),
                   sin = Load(table + half + i, n);
      Store(out + i, a * cos - b * sin, n);
      Store(out + half + i, b * cos + a * sin, n);
    }
    std::copy(x + 2 * half, x + head_dim_, out + 2 * half);
  }

  // Stores one token's key (0) or value (1).
  void Put(const float* x, Size tile, int which, Size slot) const {
    T* to = which ? Values(tile) + (slot - slot % kPair) * depth_ + slot % kPair : Keys(tile) + slot * kPair;
    const Size stride = which ? 1 : kTile, count = head_dim_;
    if constexpr (kPair == 2) {
      float inverse = 0;
      if constexpr (kShorts) inverse = 1 / (scales_[(2 * tile + which) * kTile + slot] = PoolStep(Magnitude(x, count)));
      for (Size i = 0; i < count; i += kLanes) {
        T halves[kLanes];
        if constexpr (kShorts) {
          Store(halves, ToShorts(Round(ThroughBFloat16(Load(x + i, count - i)) * inverse)));
        } else {
          StoreHalves(halves, Load(x + i, count - i));
        }
        JPT_UNROLL for (int j = 0; j < kLanes; j += 2) {
          if (which) {
            to[2 * (i + j)] = halves[j], to[2 * (i + j) + 2] = halves[j + 1];
          } else {
            std::memcpy(to + (i + j) * kTile, halves + j, 4);
          }
        }
      }
    } else if constexpr (kQuantized) {
      const float largest = Magnitude(x, count), inverse = largest > 1e-30f ? 127 / largest : 0;
      scales_[(2 * tile + which) * kTile + slot] = largest / 127;
      for (Size i = 0; i < count; i += kLanes) {
        const Ints steps = Round(Load(x + i, count - i) * inverse);
        for (Size j = 0; j < std::min<Size>(kLanes, count - i); ++j) to[(i + j) * stride] = int8_t(steps[j]);
      }
    } else if constexpr (std::is_same_v<T, BFloat16>) {
      for (Size i = 0; i < count; ++i) to[i * stride] = ToBFloat16(x[i]);
    } else {
      for (Size i = 0; i < count; ++i) to[i * stride] = x[i];
    }
  }

  void Write(Size begin, Size end) const {
    const Scratch<float> key(head_dim_);
    for (Size token = begin; token < end; ++token) {
      const Size tile = destinations_[token] / kTile, slot = destinations_[token] % kTile;
      if (tile < page_tiles_) continue;  // Nobody reads page 0, and threads would race to write it.
      for (Size head = 0; head < kv_heads_; ++head) {
        const Size index = TileIndex(tile / page_tiles_, head, tile % page_tiles_);
        Rotate(k_.Row(token) + head * head_dim_, token, key);
        Put(key, index, 0, slot);
        Put(latent_ ? key : v_.Row(token) + head * head_dim_, index, 1, slot);
      }
    }
  }

  // A sum whose factors had that step, if they were integers.
  static JPT_INLINE Floats Real(Ints sum, const float& step) { return ToFloats(sum) * step; }
  static JPT_INLINE Floats Real(Floats sum, const float&) { return sum; }

  // Adds one row, or one pair of rows, of N tiles to sums[r][v]. `a` is its factor for the first query. Of a pair, only
  // the halves that `mask` keeps count.
  template <int R, int V, int N>
  static JPT_INLINE void Accumulate(Sum (&sums)[R][V], const float* a, Size a_stride, const T* const (&tiles)[N],
                                    Size offset, uint32_t mask) {
    // Whichever side is smaller stays in registers while the other streams past.
    constexpr int kHeld = std::min(R, V), kStreamed = std::max(R, V);
    const auto factor = [&](int r) { return Floats(Words{} + LoadAs<uint32_t>(a + r * a_stride)); };
    const auto row = [&](int v) {
      const T* from = tiles[v / (V / N)] + offset + v % (V / N) * kLanes * kPair;
      if constexpr (kPair == 2) {
        return Floats(LoadAs<Words>(from) & mask);
      } else {
        return Load(from);
      }
    };
    Floats held[kHeld];
    JPT_UNROLL for (int j = 0; j < kHeld; ++j)
      held[j] = R < V ? factor(j) : row(j);
    JPT_UNROLL for (int k = 0; k < kStreamed; ++k) {
      const Floats other = R < V ? row(k) : factor(k);
      JPT_UNROLL for (int j = 0; j < kHeld; ++j) {
        Sum& sum = R < V ? sums[j][k] : sums[k][j];
        if constexpr (kShorts) {
          sum = Pinned(DotPairs(sum, Words(held[j]), Words(other)));
        } else if constexpr (kHalves) {
          sum = Pinned(DotHalves(sum, Words(held[j]), Words(other)));
        } else {
          sum = MulAdd(held[j], other, sum);
        }
      }
    }
  }

  // Scores of R queries for keys [begin, end) of a segment, rounded out to whole tiles. Few rows take several
  // tiles at once, to have enough independent sums.
  template <int R>
  __attribute__((noinline)) void Score(const float* queries, const Route& route, Size begin, Size end,
                                       float* scores) const {
    constexpr int N = std::clamp(kSums / (R * kTileVectors), 1, kMaxTiles), V = N * kTileVectors;
    const Size last = (end - 1) / kTile, depth = depth_, rows = CeilDiv(head_dim_, kPair);
    for (Size tile = begin / kTile; tile <= last; tile += N) {
      const T *keys[N], *ahead[N];
      JPT_UNROLL for (int n = 0; n < N; ++n)
        keys[n] = Keys(route.tiles[std::min(tile + n, last)]), ahead[n] = route.AfterKeys(std::min(tile + n, last));
      Sum sums[R][V];
      JPT_UNROLL for (int i = 0; i < R * V; ++i)
        sums[i / V][i % V] = Sum{};
      for (Size i = 0; i < rows; ++i) {
        JPT_UNROLL for (int n = 0; n < N; ++n)
          Prefetch(ahead[n] + i * kPair * kTile, 0);
        Accumulate(sums, queries + i, depth, keys, i * kPair * kTile, kBoth);
      }
      JPT_UNROLL for (int v = 0; v < V; ++v) {
        if (tile + v / kTileVectors > last) break;
        const Floats scale = kQuantized ? Load(route.key_scales + tile * kTile + v * kLanes) : Splat(scale_);
        JPT_UNROLL for (int r = 0; r < R; ++r)
          Store(scores + r * kSegment + tile * kTile + v * kLanes,
                Real(sums[r][v], queries[r * depth + QueryStep()]) * scale);
      }
    }
  }

  // Hides one query's scores in [begin, end) but for [first, last], the keys that it may see. Returns the highest.
  float Mask(float* scores, Size begin, Size end, Size first, Size last) const {
    for (Size i = begin; cap_ && i < end; i += kLanes) Store(scores + i, SoftCap(Load(scores + i), cap_));
    std::fill(scores + begin, scores + std::clamp(first, begin, end), -kInfinity);
    std::fill(scores + std::clamp(last + 1, begin, end), scores + end, -kInfinity);
    Floats tops = Splat(std::numeric_limits<float>::lowest());
    for (Size i = begin; i < end; i += kTile) {
      Floats highest = Load(scores + i);
      JPT_UNROLL for (int j = kLanes; j < kTile; j += kLanes)
        highest = Max(highest, Load(scores + i + j));
      tops = Max(tops, highest);
    }
    return MaxOf(tops);
  }

  // Turns the scores for [begin, end) of `rows` queries, from that row of the bundle, into weights. Each stage takes
  // all of the queries, so that the processor need not wait for the end of one query's reduction.
  __attribute__((noinline)) void Soften(float* scores, const Route& route, Size begin, Size end, const Bundle& b,
                                        Size row, Size rows, float* parts) const {
    begin -= begin % kTile, end = RoundUp(end, kTile);
    const Size size = PartSize();
    float* const tops = parts + depth_;
    for (Size r = 0; r < rows; ++r) {
      const Size position = Position(b, row + r);
      tops[r * size] = Mask(scores + r * kSegment, begin, end, Oldest(position) - route.base, position - route.base);
    }
    Extent extents[kMaxRows];
    for (Size r = 0; r < rows; ++r) {
      float* const weights = scores + r * kSegment;
      const float top = tops[r * size];
      Floats totals{};
      Extent extent;
      for (Size i = begin; i < end; i += kTile) {
        JPT_UNROLL for (int j = 0; j < kTile; j += kLanes) {
          const Floats score = Load(weights + i + j) - top;
          Floats weight = kPair == 2 ? RoughExp2(score) : Exp2(score);
          totals += weight;
          if constexpr (kQuantized) weight *= Load(route.value_scales + i + j);
          if constexpr (kShorts) extent.Add(weight);
          if constexpr (kHalves) {
            StoreHalves(weights + (i + j) / 2, weight);
          } else {
            Store(weights + i + j, weight);
          }
        }
      }
      tops[r * size + 1] = SumOf(totals), extents[r] = extent;
    }
    for (Size r = 0; kShorts && r < rows; ++r) tops[r * size + 2] = extents[r].Step();
    for (Size r = 0; kShorts && r < rows; ++r) RoundFactors(scores + r * kSegment, begin, end, tops[r * size + 2]);
  }

  // Weighted sums of the values [begin, end) for R queries, V vectors at a time from feature `from`.
  template <int R, int V>
  __attribute__((noinline)) void Mix(const float* weights, const Route& route, Size begin, Size end, Size from,
                                     float* parts) const {
    const Size depth = depth_;
    for (; from + V * kLanes <= depth; from += V * kLanes) {
      Sum sums[R][V];
      JPT_UNROLL for (int i = 0; i < R * V; ++i)
        sums[i / V][i % V] = Sum{};
      for (Size tile = begin / kTile, at = tile * kTile; at < end; ++tile, at += kTile) {
        const T *values[] = {Values(route.tiles[tile]) + from * kPair}, *ahead = route.AfterValues(tile) + from * kTile;
        const float* factors = weights + at / kPair;
        const auto add = [&](Size i, uint32_t mask) __attribute__((always_inline)) {
          JPT_UNROLL for (Size line = 0; line < Size(V * kLanes * kPair * sizeof(T)); line += 64)
            Prefetch(ahead + i * kPair * V * kLanes, line);
          Accumulate(sums, factors + i, kSegment, values, i * kPair * depth, mask);
        };
        // A token outside the range may be unwritten memory, which a weight of zero would not cancel.
        const Size low = std::max<Size>(begin - at, 0), high = std::min(end - at, kTile);
        if ((low | high) % kPair == 0) {
          for (Size i = low / kPair; i < high / kPair; ++i) add(i, kBoth);
        } else {
          for (Size i = low / 2; 2 * i < high; ++i)
            add(i, (2 * i < low ? 0 : 0xFFFF) | (2 * i + 1 < high ? ~0xFFFFu : 0));
        }
      }
      JPT_UNROLL for (int r = 0; r < R; ++r) {
        JPT_UNROLL for (int v = 0; v < V; ++v)
          Store(parts + r * PartSize() + from + v * kLanes, Real(sums[r][v], parts[r * PartSize() + depth + 2]));
      }
    }
    if constexpr (V > 1) {
      if (from < depth) Mix<R, V / 2>(weights, route, begin, end, from, parts);
    }
  }

  // The pool's index of the tile that holds a position.
  Size TileAt(const Bundle& b, Size position) const {
    const uint32_t tile = position / kTile, per_page = page_tiles_;
    return TileIndex(table_.Row(b.span)[tile / per_page], b.kv_head, tile % per_page);
  }

  // `next` is the bundle that is likely to follow this one.
  Route RouteOf(const Bundle& b, Size segment, const Bundle& next) const {
    const Size base = segment * kSegment;
    Route route;
    route.base = base;
    route.first = (std::max(base, b.oldest) - base) / kTile;
    route.count = (std::min(base + kSegment - 1, b.newest) - base) / kTile + 1 - route.first;
    for (Size i = 0; i < route.count; ++i) {
      const Size tile = route.tiles[route.first + i] = TileAt(b, base + (route.first + i) * kTile);
      route.reads[i] = Keys(tile), route.reads[route.count + i] = Values(tile);
      for (Size j = 0, at = (route.first + i) * kTile; kQuantized && j < kTile; j += kLanes) {
        const float* scales = scales_ + 2 * tile * kTile + j;
        const Ints positions = Iota() + int32_t(base + at + j);
        const Ints seen = positions >= int32_t(b.oldest) && positions <= int32_t(b.newest);
        Store(route.key_scales + at + j, Load(scales) * scale_);
        Store(route.value_scales + at + j, seen ? Load(scales + kTile) : Floats{});
      }
    }
    const bool goes_on = base + kSegment <= b.newest;
    const Bundle& then = goes_on ? b : next;
    for (Size i = 0, at = goes_on ? base + kSegment : next.oldest; i < kLookahead; ++i, at += kTile)
      route.reads[2 * route.count + i] = Keys(TileAt(then, std::min(at, then.newest)));
    return route;
  }

  // One part for each of the bundle's rows.
  void Segment(const Bundle& b, const Bundle& next, const float* queries, Size segment, float* parts) const {
    const Size base = segment * kSegment;
    const Route route = RouteOf(b, segment, next);
    alignas(64) float scores[kMaxRows * kSegment];
    const Size step = CeilDiv(b.rows, CeilDiv(b.rows, kMaxRows));
    for (Size row = 0; row < b.rows; row += step) {
      const Size rows = std::min(step, b.rows - row);
      const Size begin = std::max<Size>(Oldest(Position(b, row)) - base, 0);
      const Size end = std::min(Position(b, row + rows - 1) + 1 - base, kSegment);
      float* part = parts + row * PartSize();
      if (begin >= end) {
        std::fill_n(part, rows * PartSize(), 0.0f);
        continue;
      }
      WithConstant<kMaxRows>(rows, [&](auto constant) {
        constexpr int R = decltype(constant)::value, V = kSums / R >= 8 ? 8 : kSums / R >= 4 ? 4 : 2;
        Score<R>(queries + row * depth_, route, begin, end, scores);
        Soften(scores, route, begin, end, b, row, R, part);
        Mix<R, V>(scores, route, begin, end, 0, part);
      });
    }
  }

  // Merges each row's part into its state, which starts as zeros. A part of no keys changes nothing.
  void Fold(const float* parts, Size rows, float* states) const {
    for (Size row = 0; row < rows; ++row, parts += PartSize(), states += PartSize()) {
      if (parts[depth_ + 1] == 0) continue;
      if (states[depth_ + 1] == 0) {
        std::copy_n(parts, depth_ + 2, states);
        continue;
      }
      const float top = std::max(states[depth_], parts[depth_]);
      const Floats keep = Exp2(Splat(states[depth_] - top)), add = Exp2(Splat(parts[depth_] - top));
      for (Size i = 0; i < depth_; i += kLanes)
        Store(states + i, MulAdd(Load(parts + i), add, Load(states + i) * keep));
      states[depth_] = top, states[depth_ + 1] = parts[depth_ + 1] * add[0] + states[depth_ + 1] * keep[0];
    }
  }

  void LoadQueries(const Bundle& b, float* queries) const {
    for (Size row = 0; row < b.rows; ++row, queries += depth_) {
      Rotate(&q_[Offset(b, row)], (b.first_row + row) / group_, queries);
      std::fill(queries + head_dim_, queries + depth_, 0.0f);
      if constexpr (kHalves) {
        for (Size i = 0; i < depth_; i += kLanes) StoreHalves(queries + i / 2, Load(queries + i));
      } else if constexpr (kShorts) {
        Extent extent;
        for (Size i = 0; i < depth_; i += kLanes) extent.Add(Abs(Load(queries + i)));
        const float step = extent.Step();
        RoundFactors(queries, 0, depth_, step);
        queries[QueryStep()] = step;
      }
    }
  }

  // Folds parts(0), parts(1), ... for the bundle's segments, and writes its results.
  template <class Parts>
  void Finish(const Bundle& b, float* states, const Parts& parts) const {
    std::fill_n(states, b.rows * PartSize(), 0.0f);
    for (Size row = 0; sinks_ && row < b.rows; ++row) {  // A sink is a first key, whose value is zero.
      float* state = states + row * PartSize();
      state[depth_] = sinks_[b.kv_head * group_ + (b.first_row + row) % group_] * kLog2E, state[depth_ + 1] = 1;
    }
    for (Size i = 0; i < b.segments(); ++i) Fold(parts(i), b.rows, states);
    for (Size row = 0; row < b.rows; ++row, states += PartSize()) {
      float* out = &out_[Offset(b, row)];
      const float inverse = 1 / states[depth_ + 1];
      for (Size i = 0; i < head_dim_; i += kLanes) Store(out + i, Load(states + i) * inverse, head_dim_ - i);
    }
  }

  void RunByBundle(const std::vector<Bundle>& bundles) const {
    ParallelFor(bundles.size(), 1, [&](Size begin, Size end) {
      const Size size = kBundleRows * PartSize();
      const Scratch<float> memory(3 * size);
      float *queries = memory, *parts = memory + size, *states = memory + 2 * size;
      for (const Bundle* b = &bundles[begin]; b != bundles.data() + end; ++b) {
        LoadQueries(*b, queries);
        const Bundle& next = b == &bundles.back() ? *b : b[1];
        Finish(*b, states, [&](Size i) { return Segment(*b, next, queries, b->first_segment() + i, parts), parts; });
      }
    });
  }

  void RunBySegment(const std::vector<Bundle>& bundles) const {
    std::vector<Size> firsts{0};
    Size size = 0;
    for (const Bundle& b : bundles)
      firsts.push_back(firsts.back() + b.segments()), size = std::max(size, b.rows * PartSize());
    const Scratch<float> parts(firsts.back() * size);
    ParallelFor(firsts.back(), 1, [&](Size begin, Size end) {
      const Scratch<float> queries(size);
      for (Size piece = begin; piece < end; ++piece) {
        const Size i = std::upper_bound(firsts.begin(), firsts.end(), piece) - firsts.begin() - 1;
        LoadQueries(bundles[i], queries);
        const Bundle& next = bundles[std::min<Size>(i + 1, bundles.size() - 1)];
        Segment(bundles[i], next, queries, bundles[i].first_segment() + piece - firsts[i], parts + piece * size);
      }
    });
    ParallelFor(bundles.size(), 4, [&](Size begin, Size end) {
      const Scratch<float> states(size);
      for (Size i = begin; i < end; ++i)
        Finish(bundles[i], states, [&](Size j) { return parts + (firsts[i] + j) * size; });
    });
  }

  const Size head_dim_, depth_, pages_, window_;
  const float scale_, cap_;
  const bool chunked_, latent_;
  const Array<T> pool_;
  const Size kv_heads_, page_tiles_;
  const Array<const float> q_, k_, v_, rotation_;
  const Array<const int32_t> destinations_, lengths_, starts_, table_;
  const Size spans_, first_page_, group_;
  const Array<float> out_;
  const float* sinks_ = nullptr;
  float* scales_ = nullptr;  // [pages][kv heads][tiles][2][kTile], for a pool of integers.
};

// Nothing -> the rows of a bfloat16 tile that are interleaved, which whoever copies pages must know.
JPT_KERNEL(interleaved_rows) { call.Output<int32_t>(0, {})[0] = kDotsHalves ? 2 : 1; }

// q, k, v, rotation, destinations, starts, lengths, page table, spans, first page, sinks or nothing, pool, its
// scales if it has integers -> the result, then the pool and its scales in place.
// Numbers: head size, pages, window, scale, soft cap or 0, whether the window is chunked, whether keys are the values.
JPT_KERNEL(attention) {
  switch (call.InputType(11)) {
    case Type::kInt8: return Attention<int8_t>(call).Run();
    case Type::kInt16: return Attention<int16_t>(call).Run();
    case Type::kBFloat16: return Attention<BFloat16>(call).Run();
    default: return Attention<float>(call).Run();
  }
}

}  // namespace
}  // namespace jpt
