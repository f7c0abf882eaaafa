// int8 products with VNNI, and the operand format that AMX shares.
#pragma once

#include "cpu/dot_instructions.h"
#include "cpu/register_tile.h"

namespace fused_vit::cpu::FUSED_VIT_TIER {

template <class Shape, class AttentionEngine>
struct Int8Format : Shape {
  static constexpr int kGroup = 64, kWeightBits = 8;
  static constexpr bool kInteger = true;
  static constexpr int kZeroPoint = 128;  // the instructions take unsigned activations

  static float largest_code(int) { return 127; }
  AttentionEngine for_attention() const { return {}; }

  static FUSED_VIT_INLINE void dot(Vec& sums, Vec left, Vec right) { dot_bytes(sums, left, right); }

  FUSED_VIT_INLINE void store_left(uint8_t* at, Vec v) const {
    store_low_bytes(at, round_to_low_bits(v, kZeroPoint));
  }
};

template <class AttentionEngine>
using Int8Engine = OuterProducts<Int8Format<RegisterTile<uint8_t, 12, 2>, AttentionEngine>>;

}  // namespace fused_vit::cpu::FUSED_VIT_TIER
