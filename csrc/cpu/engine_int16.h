// int8 weights widened to 16 bits, for processors without VNNI. Their byte products saturate, but
// their 16-bit ones are exact, and two to a lane.
#pragma once

#include "cpu/engine_fma.h"

#if defined(__SSE2__)
#include <immintrin.h>
#endif

namespace fused_vit::cpu::FUSED_VIT_TIER {

// Activations have 8 bits, or with WideActivations as many as can't overflow a sum.
template <bool WideActivations>
struct Int16Format : RegisterTile<int16_t, FmaShape::kTileRows, FmaShape::kTileVecs> {
  static constexpr int kGroup = 32, kWeightBits = 8, kZeroPoint = 0;
  static constexpr bool kInteger = true, kWidensWeights = true;

  static float largest_code(int depth) {
    return WideActivations ? std::min(32767, INT32_MAX / 128 / depth) : 127;
  }
  FmaEngine for_attention() const { return {}; }

  static FUSED_VIT_INLINE void dot(Vec& sums, Vec left, Vec right) {
#if FUSED_VIT_LANES == 16 && defined(__AVX512BW__)
    const auto pairs = _mm512_madd_epi16(bit_cast<__m512i>(left), bit_cast<__m512i>(right));
#elif FUSED_VIT_LANES == 8
    const auto pairs = _mm256_madd_epi16(bit_cast<__m256i>(left), bit_cast<__m256i>(right));
#elif FUSED_VIT_LANES == 4 && defined(__SSE2__)
    const auto pairs = _mm_madd_epi16(bit_cast<__m128i>(left), bit_cast<__m128i>(right));
#else
    const auto even = [](Vec v) { return bit_cast<Ints>(bit_cast<Bits>(v) << 16) >> 16; };
    const auto odd = [](Vec v) { return bit_cast<Ints>(v) >> 16; };
    const Ints pairs = even(left) * even(right) + odd(left) * odd(right);
#endif
    sums = bit_cast<Vec>(bit_cast<Bits>(sums) + bit_cast<Bits>(pairs));
#if defined(__AVX2__)
    asm volatile("" : "+v"(sums));  // or the compiler regroups the sums, and runs out of registers
#endif
  }

  FUSED_VIT_INLINE void store_left(int16_t* at, Vec v) const {
    using Shorts = uint16_t __attribute__((vector_size(kLanes * 2)));
    const Shorts codes = __builtin_convertvector(round_to_low_bits(v), Shorts);
    std::memcpy(at, &codes, sizeof codes);
  }

  FUSED_VIT_INLINE void store_right(int16_t* group, int k, int column, Vec even, Vec odd) const {
    const Bits pairs = (round_to_low_bits(even) & 0xffff) | round_to_low_bits(odd) << 16;
    std::memcpy(group + k * kTileCols + 2 * column, &pairs, sizeof pairs);
  }
};

template <bool WideActivations>
using Int16Engine = OuterProducts<Int16Format<WideActivations>>;

}  // namespace fused_vit::cpu::FUSED_VIT_TIER
