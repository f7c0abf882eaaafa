// The two 16-bit types, rounded to nearest even by arithmetic that shares nothing with the core's.
#pragma once

#include <array>
#include <cmath>

#include "cuda_runtime.h"

namespace emulation {

template <int FractionBits>
struct Float16 {
  static constexpr int kBias = (1 << (14 - FractionBits)) - 1,
                       kInfinity = 0x7fff >> FractionBits << FractionBits;

  static uint16_t from(float value) {
    if (std::isnan(value)) return 0x7fff;
    const float size = std::fabs(value);
    const int exponent = std::isinf(size) ? kBias + 1
                         : size == 0      ? 1 - kBias
                                          : std::max(std::ilogb(size), 1 - kBias);
    const double steps = std::nearbyint(std::ldexp(double{size}, FractionBits - exponent));
    const double bits = std::fmin(((exponent + kBias - 1) << FractionBits) + steps, kInfinity);
    return static_cast<uint16_t>(bits) | std::signbit(value) << 15;
  }

  static const float* table() {
    static const auto values = [] {
      std::array<float, 1 << 16> all;
      for (int bits = 0; bits < 0x8000; ++bits) {
        const int exponent = bits >> FractionBits, fraction = bits & ((1 << FractionBits) - 1);
        const int steps = exponent ? fraction + (1 << FractionBits) : fraction;
        all[bits] = bits > kInfinity ? NAN
                    : bits == kInfinity
                        ? INFINITY
                        : std::ldexp(steps, std::max(exponent, 1) - kBias - FractionBits);
        all[bits + 0x8000] = -all[bits];
      }
      return all;
    }();
    return values.data();
  }

  uint16_t bits;
};

}  // namespace emulation

using __half = emulation::Float16<10>;
using __nv_bfloat16 = emulation::Float16<7>;
struct __half2 {
  uint16_t x, y;
};

inline __half2 __floats2half2_rn(float x, float y) { return {__half::from(x), __half::from(y)}; }
inline __half2 __floats2bfloat162_rn(float x, float y) {
  return {__nv_bfloat16::from(x), __nv_bfloat16::from(y)};
}
inline float2 __half22float2(__half2 pair) {
  return {__half::table()[pair.x], __half::table()[pair.y]};
}
inline __half2 __hfma2(__half2 a, __half2 b, __half2 c) {
  const float* value = __half::table();
  return __floats2half2_rn(fmaf(value[a.x], value[b.x], value[c.x]),
                           fmaf(value[a.y], value[b.y], value[c.y]));
}
inline __half2 __hsub2(__half2 a, __half2 b) { return __hfma2(b, __floats2half2_rn(-1, -1), a); }
