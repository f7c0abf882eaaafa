// bfloat16 products on the vector unit, and the operand format that AMX shares.
#pragma once

#include "cpu/dot_instructions.h"
#include "cpu/register_tile.h"

namespace fused_vit::cpu::FUSED_VIT_TIER {

// With two planes each value is split into high and low parts.
template <class Shape, int Planes>
struct Bf16Format : Shape {
  static constexpr int kGroup = 32, kPlanes = Planes;

  static FUSED_VIT_INLINE void dot(Vec& sums, Vec left, Vec right) { dot_bf16(sums, left, right); }

  FUSED_VIT_INLINE void store_left(uint16_t* at, Vec v) const {
    for (int plane = 0; plane < Planes; ++plane) {
      const Halves part = split_off(v);
      std::memcpy(at + plane * Shape::kStripRows * kGroup, &part, sizeof part);
    }
  }

  FUSED_VIT_INLINE void store_right(uint16_t* group, int k, int column, Vec even, Vec odd) const {
    uint16_t* at = group + k * Shape::kTileCols + 2 * column;
    for (int plane = 0; plane < Planes; ++plane) {
      const Bits pairs = zero_extend(split_off(even)) | zero_extend(split_off(odd)) << 16;
      std::memcpy(at + plane * kGroup * Shape::kTileCols, &pairs, sizeof pairs);
    }
  }

 private:
  // Returns x as bfloat16, and leaves in x what that misses.
  static FUSED_VIT_INLINE Halves split_off(Vec& x) {
    const Halves part = narrow_to_bf16(x);
    if constexpr (Planes > 1) x -= bit_cast<Vec>(zero_extend(part) << 16);
    return part;
  }
};

struct Bf16Engine : OuterProducts<Bf16Format<RegisterTile<uint16_t, 12, 2>, 1>> {
  const Bf16Engine& for_attention() const { return *this; }
};

}  // namespace fused_vit::cpu::FUSED_VIT_TIER
