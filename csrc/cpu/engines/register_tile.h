// The inner loop of every engine that runs on the vector unit.
#pragma once

#include <algorithm>

#include "cpu/engines/operands.h"

namespace fused_vit::cpu::FUSED_VIT_ISA {

// A tile whose sums are vector registers.
template <class ElementType, int TileRows, int TileVecs>
struct RegisterTile : EngineDefaults {
  using Element = ElementType;
  static constexpr int kTileRows = TileRows, kStripRows = TileRows;
  static constexpr int kTileVecs = TileVecs, kTileCols = TileVecs * kLanes;
};

template <class Format, int Rows, int Vecs>
FUSED_VIT_INLINE void store_sums(const Tile<typename Format::Element>& tile,
                                 Vec (&sums)[Rows][Vecs]) {
  float* const out = tile.sums;
  const int stride = tile.sums_stride;
  const auto at = [&](int i) { return out + i / Vecs * stride + i % Vecs * kLanes; };
  if (tile.accumulate) {
#pragma GCC unroll 32
    for (int i = 0; i < Rows * Vecs; ++i) {
      Vec& sum = sums[i / Vecs][i % Vecs];
      sum = add_sums<Format>(sum, load(at(i)));
    }
  }
#pragma GCC unroll 32
  for (int i = 0; i < Rows * Vecs; ++i) store(at(i), sums[i / Vecs][i % Vecs]);
}

// sums += a column of left's words times a row of right's, down the depth, by Format::dot.
template <class Format>
struct OuterProducts : Format {
  using Element = typename Format::Element;

  static void multiply(const Tile<Element>& tile) {
    constexpr int kRows = Format::kTileRows, kThird = ceil_div(kRows, 3);
    if (tile.rows <= kThird) return multiply_rows<kThird>(tile);
    if (tile.rows <= 2 * kThird) return multiply_rows<std::min(2 * kThird, kRows)>(tile);
    multiply_rows<kRows>(tile);
  }

 private:
  template <int Rows>
  __attribute__((noinline)) static void multiply_rows(const Tile<Element>& tile) {
    constexpr int kVecs = Format::kTileVecs, kWords = kWordsPerGroup<Format>;
    Vec sums[Rows][kVecs] = {};
    const float* left = reinterpret_cast<const float*>(tile.left);
    const float* right = reinterpret_cast<const float*>(tile.right);
    Prefetcher ahead = tile.ahead;
    for (int group = tile.groups; group > 0; --group, left += Format::kStripRows * kWords) {
      ahead.step();
#pragma GCC unroll 4
      for (int word = 0; word < kWords; ++word, right += Format::kTileCols) {
        Vec weights[kVecs];
#pragma GCC unroll 4
        for (int j = 0; j < kVecs; ++j) weights[j] = load(right + j * kLanes);
#pragma GCC unroll 16
        for (int i = 0; i < Rows; ++i) {
          const Vec x = splat_word(left + i * kWords + word);
#pragma GCC unroll 4
          for (int j = 0; j < kVecs; ++j) Format::dot(sums[i][j], x, weights[j]);
        }
      }
    }
    store_sums<Format>(tile, sums);
  }
};

}  // namespace fused_vit::cpu::FUSED_VIT_ISA
