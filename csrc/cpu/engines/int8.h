// int8 products with VNNI, and the operand format that AMX shares.
#pragma once

#include "cpu/engines/register_tile.h"
#include "cpu/engines/scaling.h"
#include "cpu/simd/dot_instructions.h"

namespace fused_vit::cpu::FUSED_VIT_ISA {

template <class Shape, class AttentionEngine>
struct Int8Format : Shape {
  static constexpr int kGroup = 64, kWeightBits = 8;
  static constexpr bool kInteger = true, kFastActivations = true;
  static constexpr int kZeroPoint = 128;  // the instructions take unsigned activations

  static FUSED_VIT_INLINE Vec unit_for(const Extent& extent, int) {
    return integer_unit(extent.peak * (1.0f / 127), extent);
  }
  AttentionEngine for_attention() const { return {}; }

  static FUSED_VIT_INLINE void dot(Vec& sums, Vec left, Vec right) { dot_bytes(sums, left, right); }

  static FUSED_VIT_INLINE Vec encode(const float* values, Vec factor) {
    const auto codes = [&](int i) __attribute__((always_inline)) {
      return round_to_low_bits(load(values + i * kLanes) * factor, kZeroPoint);
    };
    return low_bytes(low_halves(codes(0), codes(1)), low_halves(codes(2), codes(3)));
  }
};

template <class AttentionEngine>
using Int8Engine =
    OuterProducts<Int8Format<RegisterTile<uint8_t, kLanes == 16 ? 12 : 6, 2>, AttentionEngine>>;

}  // namespace fused_vit::cpu::FUSED_VIT_ISA
