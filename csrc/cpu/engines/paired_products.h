// An inner loop above the multipliers' peak, for cores whose adders would otherwise idle.
//
// Winograd (1968) gets two products from one multiplication and two additions:
//     x0 w0 + x1 w1 =  (x0 + w1)(x1 + w0) - x0 x1 - w0 w1
//                   = -(x0 - w1)(x1 - w0) + x0 x1 + w0 w1
// The last two terms depend on the row alone and on the column alone, so their totals, the
// "correction", are worked out once and taken off in the epilogue. Pairs alone would be
// bound by the adders, so they take turns with plain multiply-adds. A group of 16 values of the
// depth then issues 11 or 12 multiplications for each sum, where a plain loop issues 16.
#pragma once

#include "cpu/engines/register_tile.h"

namespace fused_vit::cpu::FUSED_VIT_ISA {

// Format::pair_sign(word) is the form of the pair that starts at that word of a group, or 0.
template <class Format>
struct PairedProducts : Format {
  using Element = typename Format::Element;
  static constexpr bool kPaired = true;

  static void multiply(const Tile<Element>& tile) {
    if (tile.rows <= Format::kTileRows / 2) return multiply_rows<Format::kTileRows / 2>(tile);
    multiply_rows<Format::kTileRows>(tile);
  }

  // By lane, for kLanes words of a row. Every vector of a group has the same pairs.
  static FUSED_VIT_INLINE void add_row_correction(Vec& correction, Vec words) {
    const Vec signs = tabulate([](int word) { return 1.0f * Format::pair_sign(word); }, Lanes{});
    Format::add_correction(correction, signs, words, next_lanes(words));
  }

  static Vec column_correction(const float* words, int groups) {
    Vec correction{};
    for (; groups > 0; --groups, words += kWords * kCols) {
      Vec of_group{};
#pragma GCC unroll 16
      for (int k = 0; k < kWords; ++k) {
        if (const float sign = Format::pair_sign(k))
          Format::add_correction(of_group, splat(sign), load(words + k * kCols),
                                 load(words + (k + 1) * kCols));
      }
      correction = add_sums<Format>(correction, of_group);
    }
    return correction;
  }

 private:
  static constexpr int kVecs = Format::kTileVecs, kCols = Format::kTileCols;
  static constexpr int kWords = kWordsPerGroup<Format>;

  template <int Rows>
  __attribute__((noinline)) static void multiply_rows(const Tile<Element>& tile) {
    Vec sums[Rows][kVecs] = {};
    const float* left = reinterpret_cast<const float*>(tile.left);
    const float* right = reinterpret_cast<const float*>(tile.right);
    Prefetcher ahead = tile.ahead;
    for (int group = tile.groups; group > 0; --group) {
      ahead.step();
      add_steps<0>(left, right, sums);
      left += Format::kStripRows * kWords;
      right += kWords * kCols;
    }
    store_sums<Format>(tile, sums);
  }

  // Words K and up of one group.
  template <int K, int Rows>
  static FUSED_VIT_INLINE void add_steps(const float* left, const float* right,
                                         Vec (&sums)[Rows][kVecs]) {
    constexpr int kSign = Format::pair_sign(K), kSteps = kSign == 0 ? 1 : 2;
    Vec w[kSteps][kVecs];
#pragma GCC unroll 4
    for (int j = 0; j < kSteps * kVecs; ++j) {
      w[j / kVecs][j % kVecs] = load(right + K * kCols + j * kLanes);
    }
#pragma GCC unroll 8
    for (int i = 0; i < Rows; ++i) {
      const typename Format::Scalar x0 = Format::scalar(left[i * kWords + K]),
                                    x1 = Format::scalar(left[i * kWords + K + kSteps - 1]);
#pragma GCC unroll 2
      for (int j = 0; j < kVecs; ++j) {
        if constexpr (kSign == 0) {
          Format::add_step(sums[i][j], w[0][j], x0);
        } else {
          Format::template add_pair<kSign>(sums[i][j], w[1][j], x0, w[0][j], x1);
        }
      }
    }
    if constexpr (K + kSteps < kWords) add_steps<K + kSteps>(left, right, sums);
  }
};

}  // namespace fused_vit::cpu::FUSED_VIT_ISA
