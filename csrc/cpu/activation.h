#pragma once

#include "core/activation_fits.h"
#include "cpu/vec.h"

namespace fused_vit::cpu::FUSED_VIT_TIER {

template <int Terms>
FUSED_VIT_INLINE Vec polynomial(Vec x, const float (&coefficients)[Terms]) {
  Vec sum = splat(coefficients[Terms - 1]);
#pragma GCC unroll 16
  for (int i = Terms - 2; i >= 0; --i) sum = sum * x + coefficients[i];
  return sum;
}

// 2^x for |x| < 126.
FUSED_VIT_INLINE Vec exp2(Vec x) {
  // Adding this rounds x to an integer, and leaves it in the low bits with the exponent's bias.
  constexpr float kRounder = 0x1.8p23f + 127;
  const Vec rounded = x + kRounder;
  return polynomial(x - (rounded - kRounder), kExp2Fit) *
         bit_cast<Vec>(bit_cast<Bits>(rounded) << 23);
}

// Far below float32's precision beside 1, and far above the subnormals.
constexpr float kNegligibleExponent = -80;

FUSED_VIT_INLINE Vec exp2_of_negative(Vec x) {
  return exp2(at_least(x, splat(kNegligibleExponent)));
}

FUSED_VIT_INLINE Vec gelu(Vec x) {
  const Vec t = at_most(magnitude(x), splat(kGeluReach));
  return at_least(x, Vec{}) - t * exp2(polynomial(t, kGeluTailFit));
}

FUSED_VIT_INLINE Vec quick_gelu(Vec x) {
  const Vec exponent = at_most(x * (-kQuickGeluSlope * kLog2E), splat(-kNegligibleExponent));
  return x / (1.0f + exp2_of_negative(exponent));
}

}  // namespace fused_vit::cpu::FUSED_VIT_TIER
