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

// Two that SIMDe 0.7 lacks.
template <class Narrow, class From>
inline __m512i Widen(From from) {
  typedef Narrow Source __attribute__((vector_size(sizeof(From))));
  typedef int32_t Wide __attribute__((vector_size(64)));
  return __m512i(__builtin_convertvector(Source(from), Wide));
}
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtepi8_epi32
#define _mm512_cvtepu16_epi32 Widen<uint16_t>
#define _mm512_cvtepi8_epi32 Widen<int8_t>
