// GELU as 32 parabolas, to within 1e-4. AVX-512 looks them up in registers, for eight
// instructions in all.
#pragma once

#include "cpu/simd/vec.h"

#if defined(__AVX512F__)
namespace fused_vit::cpu::FUSED_VIT_ISA {

constexpr int kGeluSegments = 32;
constexpr float kGeluSegmentsPerUnit = 3.5f;  // segment 16 is centred on 0

// By the Taylor series of the normal distribution function.
constexpr double exact_gelu(double x) {
  double sum = 0, term = x;
  for (int n = 0; n < 80; ++n, term *= -x * x / (2 * n)) sum += term / (2 * n + 1);
  return x * (0.5 + sum * 0.3989422804014327);
}

// The coefficient of x^power. A parabola meets GELU at its segment's three Chebyshev nodes.
constexpr double gelu_term(int power, int segment) {
  if (segment == 0) return 0;
  if (segment + 1 == kGeluSegments) return power == 1;
  constexpr double kSpread = 0.4330127 / kGeluSegmentsPerUnit;
  const double x = (segment - kGeluSegments / 2) / double{kGeluSegmentsPerUnit};
  const double below = exact_gelu(x - kSpread), at = exact_gelu(x), above = exact_gelu(x + kSpread);
  const double slope = (above - below) / (2 * kSpread);
  const double bend = (above - 2 * at + below) / (2 * kSpread * kSpread);
  return power == 0 ? at - slope * x + bend * x * x : power == 1 ? slope - 2 * bend * x : bend;
}

template <int Power, int... Lane>
FUSED_VIT_INLINE Vec look_up_term(__m512i segment, std::integer_sequence<int, Lane...>) {
  constexpr Vec kLow{static_cast<float>(gelu_term(Power, Lane))...};
  constexpr Vec kHigh{static_cast<float>(gelu_term(Power, kLanes + Lane))...};
  return _mm512_permutex2var_ps(kLow, segment, kHigh);
}

FUSED_VIT_INLINE Vec gelu_from_table(Vec x) {
  constexpr float kFirst = 0x1.8p23f;  // from here on, floats are integers in the low bits
  const Vec nearest = x * kGeluSegmentsPerUnit + (kFirst + kGeluSegments / 2);
  const auto segment = bit_cast<__m512i>(
      at_most(at_least(nearest, splat(kFirst)), splat(kFirst + kGeluSegments - 1)));
  return (look_up_term<2>(segment, Lanes{}) * x + look_up_term<1>(segment, Lanes{})) * x +
         look_up_term<0>(segment, Lanes{});
}

}  // namespace fused_vit::cpu::FUSED_VIT_ISA
#endif
