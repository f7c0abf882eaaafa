// The dot-product instructions of VNNI and AMX. The tests swap this one header for a software
// model, so that the engines run on any processor.
//
// They are inline assembly, so that the compiler can't use them unasked and because GCC's tile
// intrinsics don't declare the memory that they read.
#pragma once

#include <immintrin.h>

#include "cpu/simd/vec.h"

namespace fused_vit::cpu::FUSED_VIT_ISA {

// On 256 bits the assembler would choose AVX-512's encoding, which AVX-VNNI's processors lack.
#if FUSED_VIT_LANES == 8
#define FUSED_VIT_VNNI(op) \
  asm volatile("%{vex%} " op " %2, %1, %0" : "+x"(sums) : "x"(left), "x"(right))
#else
#define FUSED_VIT_VNNI(op) asm volatile(op " %2, %1, %0" : "+v"(sums) : "v"(left), "v"(right))
#endif

// Within each lane, into an int32 that wraps around. Bytes on the left are unsigned.
FUSED_VIT_INLINE void dot_bytes(Vec& sums, Vec left, Vec right) { FUSED_VIT_VNNI("vpdpbusd"); }
FUSED_VIT_INLINE void dot_shorts(Vec& sums, Vec left, Vec right) { FUSED_VIT_VNNI("vpdpwssd"); }

// The 16-bit values of a, then of b, which are all below 256, as bytes.
FUSED_VIT_INLINE Vec low_bytes(Vec a, Vec b) {
#if FUSED_VIT_LANES == 8
  const __m256i interleaved = _mm256_packus_epi16(bit_cast<__m256i>(a), bit_cast<__m256i>(b));
  return bit_cast<Vec>(_mm256_permute4x64_epi64(interleaved, _MM_SHUFFLE(3, 1, 2, 0)));
#else
  const __m512i interleaved = _mm512_packus_epi16(bit_cast<__m512i>(a), bit_cast<__m512i>(b));
  const __m512i order = _mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7);
  return bit_cast<Vec>(_mm512_maskz_permutexvar_epi64(0xff, order, interleaved));
#endif
}

#if defined(FUSED_VIT_TILES)
FUSED_VIT_INLINE void tile_configure(const void* config) {
  asm volatile("ldtilecfg (%0)" : : "r"(config) : "memory");
}

FUSED_VIT_INLINE void tile_release() { asm volatile("tilerelease"); }

template <int Tile>
FUSED_VIT_INLINE void tile_zero() {
  asm volatile("tilezero %%tmm%c0" : : "i"(Tile));
}

template <int Tile>
FUSED_VIT_INLINE void tile_load(const void* from, int64_t stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(Tile) : "memory");
}

// For data that should not push the other operand out of L1.
template <int Tile>
FUSED_VIT_INLINE void tile_stream(const void* from, int64_t stride) {
  asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(Tile) : "memory");
}

template <int Tile>
FUSED_VIT_INLINE void tile_store(void* to, int64_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(to), "r"(stride), "i"(Tile) : "memory");
}

// Sums[m][n] += Left[m][2k] * Right[k][2n] + Left[m][2k + 1] * Right[k][2n + 1], over k
template <int Sums, int Left, int Right>
FUSED_VIT_INLINE void tile_dot_bf16() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(Left), "i"(Right));
}

// The same over four bytes, unsigned on the left and signed on the right, into int32.
template <int Sums, int Left, int Right>
FUSED_VIT_INLINE void tile_dot_bytes() {
  asm volatile("tdpbusd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(Left), "i"(Right));
}

using Halves = uint16_t __attribute__((vector_size(32)));

FUSED_VIT_INLINE Halves narrow_to_bf16(Vec x) {
  Halves halves;
  asm("vcvtneps2bf16 %1, %0" : "=v"(halves) : "v"(x));
  return halves;
}

FUSED_VIT_INLINE Bits zero_extend(Halves x) {
  return bit_cast<Bits>(_mm512_maskz_cvtepu16_epi32(0xffff, bit_cast<__m256i>(x)));
}
#endif

}  // namespace fused_vit::cpu::FUSED_VIT_ISA
