// Vectors as wide as the instruction set being compiled for. Every intrinsic in the package is in this file.
//
// Sources are built with -ffp-contract=off, so a multiply and an add fuse only where MulAdd says so, and an
// element gets the same bits in any lane of any loop.
#pragma once

#include <algorithm>
#include <cstring>
#include <limits>
#include <utility>

#include "call.h"

// A test build defines these itself, and supplies the intrinsics in software.
#if !defined(JPT_AVX512)
#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif
#if defined(__AVX512BW__)
#define JPT_AVX512 1
#endif
#if defined(__AVX512VNNI__)
#define JPT_VNNI 1
#endif
#if defined(__AVX512BF16__)
#define JPT_BF16 1
#endif
#endif

#define JPT_INLINE inline __attribute__((always_inline))
#if !defined(JPT_UNROLL)
#define JPT_UNROLL _Pragma("GCC unroll 32")
#endif

namespace jpt {

#if JPT_AVX512
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

template <class T, int N>
struct VectorOf {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
};
template <class T, int N = kLanes>
using Vector = typename VectorOf<T, N>::type;

using Floats = Vector<float>;
using Ints = Vector<int32_t>;
using Words = Vector<uint32_t>;

constexpr float kInfinity = std::numeric_limits<float>::infinity();

template <class To>
JPT_INLINE To LoadAs(const void* from) {
  To value;
  std::memcpy(&value, from, sizeof value);
  return value;
}
template <class V>
JPT_INLINE void Store(void* to, V value) {
  std::memcpy(to, &value, sizeof value);
}

JPT_INLINE Floats Splat(float x) { return x - Floats{}; }
JPT_INLINE Floats ToFloats(Ints x) { return __builtin_convertvector(x, Floats); }
JPT_INLINE Ints Iota() {
  Ints lanes{};
  JPT_UNROLL for (int i = 0; i < kLanes; ++i)
    lanes[i] = i;
  return lanes;
}

JPT_INLINE float ToFloat(float x) { return x; }
JPT_INLINE float ToFloat(BFloat16 x) {
  const uint32_t bits = uint32_t(x) << 16;
  return LoadAs<float>(&bits);
}
JPT_INLINE BFloat16 ToBFloat16(float x) {
  const uint32_t bits = LoadAs<uint32_t>(&x);
  return BFloat16(x != x ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

// The nearest bfloat16 to each finite lane.
JPT_INLINE Floats ThroughBFloat16(Floats x) { return Floats((Words(x) + 0x7FFF + (Words(x) >> 16 & 1)) & 0xFFFF0000); }

// kLanes elements, widened to float.
JPT_INLINE Floats Load(const float* from) { return LoadAs<Floats>(from); }
JPT_INLINE Floats Load(const BFloat16* from) {
#if JPT_AVX512
  return Floats(Words(_mm512_cvtepu16_epi32(LoadAs<__m256i>(from))) << 16);
#elif defined(__AVX2__)
  return Floats(Words(_mm256_cvtepu16_epi32(LoadAs<__m128i>(from))) << 16);
#elif defined(__aarch64__)
  return Floats(vshll_n_u16(LoadAs<uint16x4_t>(from), 16));
#else
  return Floats(__builtin_convertvector(LoadAs<Vector<uint16_t>>(from), Words) << 16);
#endif
}
JPT_INLINE Ints LoadInts(const int8_t* from) {
#if JPT_AVX512
  return Ints(_mm512_cvtepi8_epi32(LoadAs<__m128i>(from)));
#elif defined(__AVX2__)
  return Ints(_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from))));
#else
  return Ints(Words(Words{} + LoadAs<uint32_t>(from)) << Words{24, 16, 8, 0}) >> 24;
#endif
}
JPT_INLINE Floats Load(const int8_t* from) { return ToFloats(LoadInts(from)); }

// The same for the end of an array: only `count` elements are touched if that is fewer than kLanes.
template <class T>
JPT_INLINE Floats Load(const T* from, Size count, T fill = T{}) {
  if (__builtin_expect(count >= kLanes, 1)) return Load(from);
  T padded[kLanes];
  for (int i = 0; i < kLanes; ++i) padded[i] = i < count ? from[i] : fill;
  return Load(padded);
}
JPT_INLINE void Store(float* to, Floats value, Size count) {
  if (__builtin_expect(count >= kLanes, 1)) return Store(to, value);
  float lanes[kLanes];
  Store(lanes, value);
  for (int i = 0; i < count; ++i) to[i] = lanes[i];
}

// a * b + c, fused where the processor can.
JPT_INLINE Floats MulAdd(Floats a, Floats b, Floats c) {
#if JPT_AVX512
  return Floats(_mm512_fmadd_ps(__m512(a), __m512(b), __m512(c)));
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// Both give `b` if either is NaN.
template <class V>
JPT_INLINE V Max(V a, V b) {
  return a > b ? a : b;
}
template <class V>
JPT_INLINE V Min(V a, V b) {
  return a < b ? a : b;
}

// Combines the lanes by halves, in a fixed order.
template <class T, int N, class Op>
JPT_INLINE T Reduce(Vector<T, N> x, Op op) {
  if constexpr (N == 2) {
    return op(T(x[0]), T(x[1]));
  } else {
    Vector<T, N / 2> halves[2];
    Store(halves, x);
    return Reduce<T, N / 2>(op(halves[0], halves[1]), op);
  }
}
template <class V, class T = std::decay_t<decltype(V{}[0])>>
JPT_INLINE T SumOf(V x) {
  return Reduce<T, kLanes>(x, [](auto a, auto b) { return a + b; });
}
template <class V, class T = std::decay_t<decltype(V{}[0])>>
JPT_INLINE T MaxOf(V x) {
  return Reduce<T, kLanes>(x, [](auto a, auto b) { return Max(a, b); });
}

// Lane i of the result is lane Index(i) of `a` followed by `b`.
template <int (*Index)(int), int... I>
JPT_INLINE Ints Shuffle(Ints a, Ints b, std::integer_sequence<int, I...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Index(I)...);
#else
  return __builtin_shuffle(a, b, Ints{Index(I)...});
#endif
}
constexpr int Even(int i) { return 2 * i; }
constexpr int Odd(int i) { return 2 * i + 1; }

// Lane i of the result combines the lanes of vectors[i], for kLanes vectors, in a third of the time of as many Reduces.
template <int Count = kLanes, class Op>
JPT_INLINE Ints ReduceEach(const Ints* vectors, const Op& op) {
  if constexpr (Count == 1) {
    return *vectors;
  } else {
    const Ints a = ReduceEach<Count / 2>(vectors, op), b = ReduceEach<Count / 2>(vectors + Count / 2, op);
    constexpr std::make_integer_sequence<int, kLanes> lanes;
    return op(Shuffle<Even>(a, b, lanes), Shuffle<Odd>(a, b, lanes));
  }
}

// To nearest, ties to even, for |x| < 2^22: adding 1.5 * 2^23 leaves the integer in the low bits.
JPT_INLINE Ints Round(Floats x) { return Ints(Words(x + 12582912.0f) - 0x4B400000u); }

// The low half of each lane.
JPT_INLINE Vector<int16_t> ToShorts(Ints x) { return __builtin_convertvector(x, Vector<int16_t>); }

// The low byte of each lane.
JPT_INLINE Vector<int8_t> ToBytes(Ints x) {
#if defined(__AVX512BW__)
  return Vector<int8_t>(_mm512_cvtepi32_epi8(__m512i(x)));
#else
  // In one step, the compiler would take the lanes one by one.
  return __builtin_convertvector(ToShorts(x), Vector<int8_t>);
#endif
}

// Within 2 ulp. Exactly 1 at 0, and 0 below -87; stops growing at 88; keeps NaN.
JPT_INLINE Floats Exp(Floats x) {
  const Floats clamped = Min(Splat(88), Max(Splat(-87), x));
  const Ints power = Round(clamped * 1.44269504f);
  const Floats n = ToFloats(power);
  const Floats r = MulAdd(n, Splat(2.12194440e-4f), MulAdd(n, Splat(-0.693359375f), clamped));  // ln 2 in two parts
  Floats series = Splat(1.0f / 5040);
  JPT_UNROLL for (float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = MulAdd(series, r, Splat(term));
  }
  return x < -87.0f ? Floats{} : series * Floats((Words(power) + 127) << 23);
}

// 2^x for x <= 0, within 3e-7 and in two thirds of Exp's time. Exactly 1 at 0, and 0 below -126.5; keeps NaN.
JPT_INLINE Floats Exp2(Floats x) {
  constexpr float kRounder = 12582912.0f + 127;  // As in Round, plus the exponent's bias.
  x = Max(Splat(-127), x);
  const Floats shifted = x + kRounder, r = x - (shifted - kRounder);
  Floats series = Splat(0.00132647461f);  // A minimax fit on [-0.5, 0.5].
  JPT_UNROLL for (float term : {0.0096715204f, 0.0555073377f, 0.24022242f, 0.693146978f, 1.0f})
    series = MulAdd(series, r, Splat(term));
  return series * Floats(Words(shifted) << 23);
}

// Exp2 within 1e-4, which is finer than bfloat16, and 0 at minus infinity. Only AVX-512 has a quicker way than Exp2.
JPT_INLINE Floats RoughExp2(Floats x) {
#if defined(__AVX512DQ__)
  const Floats fraction = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  Floats series = Splat(0.0770670420f);  // A minimax fit on [0, 1].
  JPT_UNROLL for (float term : {0.227644991f, 0.695116786f, 1.0f})
    series = MulAdd(series, fraction, Splat(term));
  return _mm512_scalef_ps(series, x);
#else
  return Exp2(x);
#endif
}

// cap * tanh(x / cap)
JPT_INLINE Floats SoftCap(Floats x, float cap) { return cap - (2 * cap) / (Exp(x * (2 / cap)) + 1.0f); }

// Adds to each lane of `sum` the dot product of that lane's two int16 in `a` and `b`.
JPT_INLINE Ints DotPairs(Ints sum, Words a, Words b) {
#if JPT_VNNI
  return Ints(_mm512_dpwssd_epi32(__m512i(sum), __m512i(a), __m512i(b)));
#elif JPT_AVX512
  return sum + Ints(_mm512_madd_epi16(__m512i(a), __m512i(b)));
#elif defined(__AVX2__)
  return sum + Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
#elif defined(__SSE2__)
  return sum + Ints(_mm_madd_epi16(__m128i(a), __m128i(b)));
#elif defined(__aarch64__)
  const int16x8_t x = int16x8_t(a), y = int16x8_t(b);
  return sum + vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
#else
  return sum + (Ints(a) >> 16) * (Ints(b) >> 16) + (Ints(a << 16) >> 16) * (Ints(b << 16) >> 16);
#endif
}

// The same for a lane's four bytes. Those of `b` are signed, and those of `a` as kQuads says.
enum class Quads {
  kNone,
  kSigned,
  kUnsigned,
  kNarrow,  // Unsigned, and `sum` is two int16 a lane, each taking two products: room for eight rounds of 4 bits.
};
#if JPT_VNNI
constexpr Quads kQuads = Quads::kUnsigned;
JPT_INLINE Ints DotQuads(Ints sum, Words a, Words b) {
  return Ints(_mm512_dpbusd_epi32(__m512i(sum), __m512i(a), __m512i(b)));
}
#elif JPT_AVX512
constexpr Quads kQuads = Quads::kNarrow;
JPT_INLINE Ints DotQuads(Ints sum, Words a, Words b) {
  return Ints(_mm512_add_epi16(__m512i(sum), _mm512_maddubs_epi16(__m512i(a), __m512i(b))));
}
#elif defined(__AVX2__)
constexpr Quads kQuads = Quads::kNarrow;
JPT_INLINE Ints DotQuads(Ints sum, Words a, Words b) {
  return Ints(_mm256_add_epi16(__m256i(sum), _mm256_maddubs_epi16(__m256i(a), __m256i(b))));
}
#elif defined(__ARM_FEATURE_DOTPROD)
constexpr Quads kQuads = Quads::kSigned;
JPT_INLINE Ints DotQuads(Ints sum, Words a, Words b) { return vdotq_s32(sum, int8x16_t(a), int8x16_t(b)); }
#else
constexpr Quads kQuads = Quads::kNone;
Ints DotQuads(Ints sum, Words a, Words b);
#endif

// Adds to each lane of `sum` the dot product of that lane's two bfloat16 in `a` and `b`, at the rate of one MulAdd.
#if JPT_BF16
constexpr bool kDotsHalves = true;
JPT_INLINE Floats DotHalves(Floats sum, Words a, Words b) { return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b)); }
JPT_INLINE void StoreHalves(void* to, Floats x) { Store(to, _mm512_cvtneps_pbh(x)); }
#else
constexpr bool kDotsHalves = false;
Floats DotHalves(Floats sum, Words a, Words b);
void StoreHalves(void* to, Floats x);
#endif

// The lower or upper half of a vector of finite float16, widened. Subnormals survive, though XLA flushes float32's.
#if defined(__AVX512F__)
JPT_INLINE Floats FromFloat16(Words x, bool upper) {
  return _mm512_cvtph_ps(upper ? _mm512_extracti64x4_epi64(__m512i(x), 1) : _mm512_castsi512_si256(__m512i(x)));
}
#elif defined(__F16C__) && !JPT_AVX512
JPT_INLINE Floats FromFloat16(Words x, bool upper) {
  return _mm256_cvtph_ps(upper ? _mm256_extracti128_si256(__m256i(x), 1) : _mm256_castsi256_si128(__m256i(x)));
}
#elif defined(__aarch64__)
JPT_INLINE Floats FromFloat16(Words x, bool upper) {
  return upper ? vcvt_high_f32_f16(float16x8_t(x)) : vcvt_f32_f16(vget_low_f16(float16x8_t(x)));
}
#else
__attribute__((noinline, const)) inline Floats FromFloat16(Words x, bool upper) {
  const Words bits =
      __builtin_convertvector(LoadAs<Vector<uint16_t>>(reinterpret_cast<uint16_t*>(&x) + upper * kLanes), Words);
  const Ints size = Ints(bits & 0x7FFF);
  const Ints widened = size < 0x400 ? Ints(ToFloats(size) * 0x1p-24f) : (size << 13) + (112 << 23);
  return Floats(Words(widened) | bits >> 15 << 31);
}
#endif

// Replaces each byte, which is below 16, by that entry of `table`.
#if defined(__AVX512BW__)
JPT_INLINE Words LookUp(const uint8_t* table, Words x) {
  return Words(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(LoadAs<__m128i>(table)), __m512i(x)));
}
#elif defined(__AVX2__) && !JPT_AVX512
JPT_INLINE Words LookUp(const uint8_t* table, Words x) {
  return Words(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(LoadAs<__m128i>(table)), __m256i(x)));
}
#elif defined(__aarch64__)
JPT_INLINE Words LookUp(const uint8_t* table, Words x) { return Words(vqtbl1q_u8(vld1q_u8(table), uint8x16_t(x))); }
#else
__attribute__((noinline, pure)) inline Words LookUp(const uint8_t* table, Words x) {
  auto bytes = Vector<uint8_t, 4 * kLanes>(x);
  for (int i = 0; i < 4 * kLanes; ++i) bytes[i] = table[bytes[i]];
  return Words(bytes);
}
#endif

// Makes the compiler hold `x` in a register here. Otherwise it regroups an unrolled tile's sums and spills them.
// It takes a copy, because GCC keeps a whole array in memory once an element of it is an operand of `asm`.
template <class V>
JPT_INLINE V Pinned(V x) {
#if defined(__x86_64__) && (defined(__AVX512F__) || !JPT_AVX512)
  asm volatile("" : "+v"(x));
#elif defined(__aarch64__)
  asm volatile("" : "+w"(x));
#endif
  return x;
}

// Prefetching never faults, but a pointer past its array would be undefined; hence the integer arithmetic.
JPT_INLINE void Prefetch(const void* base, Size bytes_ahead) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + bytes_ahead));
}

// Calls f(std::integral_constant<int, n>) for 1 <= n <= Most.
template <int Most, class F>
JPT_INLINE void WithConstant(Size n, const F& f) {
  if (n == Most) return f(std::integral_constant<int, Most>{});
  if constexpr (Most > 1) WithConstant<Most - 1>(n, f);
}

JPT_INLINE Floats Abs(Floats x) { return Floats(Ints(x) & 0x7FFFFFFF); }

// The largest magnitude. Comparing bits lets NaN win.
template <class T>
JPT_INLINE float Magnitude(const T* x, Size count) {
  Ints largest{};
  for (Size i = 0; i < count; i += kLanes) largest = Max(largest, Ints(Abs(Load(x + i, count - i))));
  const int32_t bits = MaxOf(largest);
  return LoadAs<float>(&bits);
}

}  // namespace jpt
