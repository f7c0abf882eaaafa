// float32 products on the vector unit. For narrower precisions the operands are rounded as they
// are stored, which gives that precision's error at float32's speed.
#pragma once

#include "cpu/operands.h"
#include "cpu/rounding.h"

namespace fused_vit::cpu::FUSED_VIT_TIER {

// The layout and rounding that the float32 engines share.
template <int TileRows, int TileVecs>
struct FloatEngine {
  using Element = float;
  static constexpr int kTileRows = TileRows, kStripRows = TileRows;
  static constexpr int kTileVecs = TileVecs, kTileCols = TileVecs * kLanes;
  static constexpr int kGroup = kTileCols < 16 ? kTileCols : 16, kPlanes = 1;
  // 16 KB of weights stay in L1 while all rows stream past them.
  static constexpr int kSliceGroups = (16 << 10) / (kGroup * kTileCols * sizeof(float));
  static constexpr bool kRunsBesideVectors = false, kPaired = false;
  struct Session {};

  FUSED_VIT_INLINE void store_left(float* at, Vec v) const { store(at, round_to(precision, v)); }

  // A group is [kGroup][kTileCols].
  FUSED_VIT_INLINE void store_right(float* group, int k, int column, Vec even, Vec odd) const {
    store(group + k * kTileCols + column, round_to(precision, even));
    store(group + (k + 1) * kTileCols + column, round_to(precision, odd));
  }

  template <int Rows>
  static FUSED_VIT_INLINE void store_sums(const Tile<float>& tile, Vec (&sums)[Rows][TileVecs]) {
    float* const out = tile.sums;
    const int stride = tile.sums_stride;
    if (tile.accumulate) {
#pragma GCC unroll 32
      for (int i = 0; i < Rows * TileVecs; ++i) {
        sums[i / TileVecs][i % TileVecs] += load(out + i / TileVecs * stride + i % TileVecs * kLanes);
      }
    }
#pragma GCC unroll 32
    for (int i = 0; i < Rows * TileVecs; ++i) {
      store(out + i / TileVecs * stride + i % TileVecs * kLanes, sums[i / TileVecs][i % TileVecs]);
    }
  }

  // One step of the depth: a column of `left` times a row of `right`.
  template <int Rows>
  static FUSED_VIT_INLINE void add_outer_product(const float* left, const float* right,
                                                 Vec (&sums)[Rows][TileVecs]) {
    Vec weights[TileVecs];
#pragma GCC unroll 4
    for (int j = 0; j < TileVecs; ++j) weights[j] = load(right + j * kLanes);
#pragma GCC unroll 16
    for (int i = 0; i < Rows; ++i) {
      const Vec x = splat(left[i * kGroup]);
#pragma GCC unroll 4
      for (int j = 0; j < TileVecs; ++j) sums[i][j] += x * weights[j];
    }
  }

  Precision precision;
};

// Sums take three quarters of the registers: 24 of 32 on AVX-512 and NEON, 12 of 16 elsewhere.
#if defined(__aarch64__)
using FmaShape = FloatEngine<6, 4>;
#else
using FmaShape = FloatEngine<kLanes == 16 ? 12 : 6, 2>;
#endif

struct FmaEngine : FmaShape {
  using AttentionEngine = FmaEngine;
  const FmaEngine& for_attention() const { return *this; }

  static void multiply(const Tile<float>& tile) {
    if (tile.rows <= kTileRows / 3) return multiply_rows<kTileRows / 3>(tile);
    if (tile.rows <= kTileRows / 3 * 2) return multiply_rows<kTileRows / 3 * 2>(tile);
    multiply_rows<kTileRows>(tile);
  }

 private:
  template <int Rows>
  __attribute__((noinline)) static void multiply_rows(const Tile<float>& tile) {
    Vec sums[Rows][kTileVecs] = {};
    const float* left = tile.left;
    const float* right = tile.right;
    for (int group = tile.groups; group > 0; --group, left += kStripRows * kGroup) {
#pragma GCC unroll 4
      for (int k = 0; k < kGroup; ++k, right += kTileCols) add_outer_product(left + k, right, sums);
    }
    store_sums(tile, sums);
  }
};

}  // namespace fused_vit::cpu::FUSED_VIT_TIER
