// 16-bit fixed point with VNNI, plain and paired.
#pragma once

#include "cpu/engines/int16.h"
#include "cpu/simd/dot_instructions.h"

namespace fused_vit::cpu::FUSED_VIT_ISA {

template <int TileRows>
struct Vnni16Format : Int16Format<TileRows, 2> {
  static FUSED_VIT_INLINE void dot(Vec& sums, Vec left, Vec right) {
    dot_shorts(sums, left, right);
  }
};

struct Vnni16Engine : OuterProducts<Vnni16Format<FmaShape::kTileRows>> {
  Vnni16Engine for_attention() const { return {}; }
};

struct PairedVnni16Engine : PairedProducts<Int16Pairs<Vnni16Format<8>, 3>> {
  PairedVnni16Engine for_attention() const { return {}; }
};

}  // namespace fused_vit::cpu::FUSED_VIT_ISA
