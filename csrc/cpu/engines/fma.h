// float32 products on the vector unit. For narrower precisions the operands are rounded as they
// are stored, which gives that precision's error at float32's speed.
#pragma once

#include "cpu/engines/register_tile.h"
#include "cpu/simd/rounding.h"

namespace fused_vit::cpu::FUSED_VIT_ISA {

template <int TileRows, int TileVecs>
struct FloatFormat : RegisterTile<float, TileRows, TileVecs> {
  static constexpr int kTileCols = TileVecs * kLanes, kGroup = kTileCols < 16 ? kTileCols : 16;

  static FUSED_VIT_INLINE void dot(Vec& sums, Vec left, Vec right) { sums += left * right; }

  FUSED_VIT_INLINE void store_left(float* at, Vec v) const { store(at, round_to(precision, v)); }

  FUSED_VIT_INLINE void store_right(float* group, int k, int column, Vec even, Vec odd) const {
    store(group + k * kTileCols + column, round_to(precision, even));
    store(group + (k + 1) * kTileCols + column, round_to(precision, odd));
  }

  Precision precision = Precision::kFp32;
};

// Sums take three quarters of the registers: 24 of 32 on AVX-512 and NEON, 12 of 16 elsewhere.
#if defined(__aarch64__)
using FmaShape = FloatFormat<6, 4>;
#else
using FmaShape = FloatFormat<kLanes == 16 ? 12 : 6, 2>;
#endif

struct FmaEngine : OuterProducts<FmaShape> {
  const FmaEngine& for_attention() const { return *this; }
};

}  // namespace fused_vit::cpu::FUSED_VIT_ISA
