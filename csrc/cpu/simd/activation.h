// With Fast, errors reach 2e-4, which is below what rounding to bfloat16 or int8 adds.
#pragma once

#include "base/activation.h"
#include "cpu/simd/gelu_table.h"
#include "cpu/simd/vec.h"

namespace fused_vit::cpu::FUSED_VIT_ISA {

template <int Terms>
FUSED_VIT_INLINE Vec polynomial(Vec x, const float (&coefficients)[Terms]) {
  Vec sum = splat(coefficients[Terms - 1]);
#pragma GCC unroll 16
  for (int i = Terms - 2; i >= 0; --i) sum = sum * x + coefficients[i];
  return sum;
}

// 2^x for |x| < 126, and with AVX-512 for any x.
template <bool Fast>
FUSED_VIT_INLINE Vec exp2(Vec x) {
  const auto of_fraction = [](Vec fraction) __attribute__((always_inline)) {
    return Fast ? polynomial(fraction, kFastExp2Fit) : polynomial(fraction, kExp2Fit);
  };
#if defined(__AVX512DQ__)
  const Vec fraction = _mm512_maskz_reduce_ps(0xffff, x, _MM_FROUND_TO_NEAREST_INT);
  return _mm512_maskz_scalef_ps(0xffff, of_fraction(fraction), x - fraction);
#else
  // Adding this rounds x to an integer, and leaves it in the low bits with the exponent's bias.
  constexpr float kRounder = 0x1.8p23f + 127;
  const Vec rounded = x + kRounder;
  return of_fraction(x - (rounded - kRounder)) * bit_cast<Vec>(bit_cast<Bits>(rounded) << 23);
#endif
}

// Far below float32's precision beside 1, and far above the subnormals.
constexpr float kNegligibleExponent = -80;

template <bool Fast>
FUSED_VIT_INLINE Vec exp2_of_negative(Vec x) {
#if !defined(__AVX512DQ__)
  x = at_least(x, splat(kNegligibleExponent));
#endif
  return exp2<Fast>(x);
}

template <bool Fast>
FUSED_VIT_INLINE Vec gelu(Vec x) {
#if defined(__AVX512F__)
  if constexpr (Fast) return gelu_from_table(x);
#endif
  const Vec t = at_most(magnitude(x), splat(kGeluReach));
  return at_least(x, Vec{}) - t * exp2<Fast>(polynomial(t, kGeluTailFit));
}

template <bool Fast>
FUSED_VIT_INLINE Vec quick_gelu(Vec x) {
  const Vec exponent = at_most(x * (-kQuickGeluSlope * kLog2E), splat(-kNegligibleExponent));
  return x / (1.0f + exp2_of_negative<Fast>(exponent));
}

}  // namespace fused_vit::cpu::FUSED_VIT_ISA
