// Forced into every source to run the AVX-512 code on a processor without it, through SIMDe.
#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512/add.h>
#include <simde/x86/avx512/cvt.h>
#include <simde/x86/avx512/dpbusd.h>
#include <simde/x86/avx512/dpwssd.h>
#include <simde/x86/avx512/fmadd.h>
#include <simde/x86/avx512/madd.h>
#include <simde/x86/avx512/maddubs.h>

#define JPT_AVX512 1

// Out of line, or the tiles take many minutes to compile.
template <auto Intrinsic, class... Vectors>
__attribute__((noinline)) auto Outlined(Vectors... vectors) {
  return Intrinsic(vectors...);
}
#undef _mm512_dpbusd_epi32
#define _mm512_dpbusd_epi32 Outlined<simde_mm512_dpbusd_epi32>
#undef _mm512_dpwssd_epi32
#define _mm512_dpwssd_epi32 Outlined<simde_mm512_dpwssd_epi32>
#undef _mm512_fmadd_ps
#define _mm512_fmadd_ps Outlined<simde_mm512_fmadd_ps>
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 Outlined<simde_mm512_madd_epi16>
#undef _mm512_maddubs_epi16
#define _mm512_maddubs_epi16 Outlined<simde_mm512_maddubs_epi16>

// Two that SIMDe 0.7 lacks.
template <class Narrow, class From>
__attribute__((noinline)) __m512i Widen(From from) {
  typedef Narrow Source __attribute__((vector_size(sizeof(From))));
  typedef int32_t Wide __attribute__((vector_size(64)));
  return __m512i(__builtin_convertvector(Source(from), Wide));
}
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtepi8_epi32
#define _mm512_cvtepu16_epi32 Widen<uint16_t>
#define _mm512_cvtepi8_epi32 Widen<int8_t>
