// float32 products above the FMA units' peak, for cores whose adders would otherwise idle.
//
// Winograd (1968) gets two products from one multiplication and two additions:
//     x0 w0 + x1 w1 =  (x0 + w1)(x1 + w0) - x0 x1 - w0 w1
//                   = -(x0 - w1)(x1 - w0) + x0 x1 + w0 w1
// The last two terms depend on the row alone and on the column alone, so their totals, the
// "excess", are worked out once and taken off in the epilogue. Of every four steps of the depth,
// two go this way and two as plain FMAs, which loads both kinds of pipe. The two forms alternate,
// so that the excess stays small when all of a row has one sign.
//
// x + w loses the smaller of the two unless they are of a size. So each row and each column is
// first scaled by a power of two, which is exact, to a mean square near 1.
#pragma once

#include "cpu/engine_fma.h"

namespace fused_vit::cpu::FUSED_VIT_TIER {

// 8 sums, 4 weights, 2 activations and 2 temporaries fill AVX2's 16 registers.
struct PairedEngine : FloatEngine<4, 2> {
  static constexpr bool kPaired = true;
  static constexpr int kPeriod = 8;  // steps: +pair, two plain, -pair, two plain

  using AttentionEngine = FmaEngine;  // its operands are used too few times to repay balancing
  FmaEngine for_attention() const { return {{precision}}; }

  __attribute__((noinline)) static void multiply(const Tile<float>& tile) {
    Vec sums[kTileRows][kTileVecs] = {};
    const float* left = tile.left;
    const float* right = tile.right;
    for (int group = tile.groups; group > 0; --group) {
#pragma GCC unroll 2
      for (int k = 0; k < kGroup; k += kPeriod) {
        add_quad<+1>(left + k, right + k * kTileCols, sums);
        add_quad<-1>(left + k + 4, right + (k + 4) * kTileCols, sums);
      }
      left += kStripRows * kGroup;
      right += kGroup * kTileCols;
    }
    store_sums(tile, sums);
  }

  static RowTerms balance_row(const Left<PairedEngine>& left, int row) {
    static_assert(kLanes == kPeriod && kGroup == 2 * kLanes);
    constexpr int kStep = Left<PairedEngine>::kGroupElements;
    float* const first = left.at(row, 0);
    float* const end = first + left.strip_stride();
    Vec squares[2] = {};
    for (float* at = first; at < end; at += kStep) {
      for (int half = 0; half < 2; ++half) {
        const Vec x = load(at + half * kLanes);
        squares[half] += x * x;
      }
    }
    const Vec size = size_of(sum_lanes(squares[0] + squares[1]), left.padded_depth());
    const Vec factor = reciprocal(size);
    Vec products[2] = {};
    for (float* at = first; at < end; at += kStep) {
      for (int half = 0; half < 2; ++half) {
        const Vec x = load(at + half * kLanes) * factor;
        store(at + half * kLanes, x);
        products[half] += x * swap_lanes<1>(x, Lanes{});
      }
    }
    const Vec total = products[0] + products[1];
    return {total[0] - total[4], size[0]};
  }

  // Balances kLanes columns, and multiplies their `scale` to match.
  static void balance_columns(float* columns, int depth, float* scale, float* excess) {
    const auto at = [&](int k) { return columns + size_t{kTileCols} * k; };
    Vec squares{};
    for (int k = 0; k < depth; ++k) squares += load(at(k)) * load(at(k));
    const Vec size = size_of(squares, depth);
    const Vec factor = reciprocal(size);
    for (int k = 0; k < depth; ++k) store(at(k), load(at(k)) * factor);
    Vec total{};
    for (int k = 0; k < depth; k += kPeriod) {
      total += load(at(k)) * load(at(k + 1)) - load(at(k + 4)) * load(at(k + 5));
    }
    store(scale, load(scale) * size);
    store(excess, total);
  }

 private:
  // The power of two nearest the root mean square. 0 for zeros, whose products are then exactly 0.
  static Vec size_of(Vec squares, int count) {
    const Bits exponent = bit_cast<Bits>(squares / static_cast<float>(count)) >> 23 & 0xff;
    return squares == 0.0f ? Vec{} : bit_cast<Vec>((exponent + 128) / 2 << 23);
  }

  static Vec reciprocal(Vec size) { return size == 0.0f ? Vec{} : 1.0f / size; }

  template <int Sign>
  static FUSED_VIT_INLINE void add_quad(const float* left, const float* right,
                                        Vec (&sums)[kTileRows][kTileVecs]) {
    Vec w0[kTileVecs], w1[kTileVecs];
#pragma GCC unroll 2
    for (int j = 0; j < kTileVecs; ++j) {
      w0[j] = load(right + j * kLanes);
      w1[j] = load(right + kTileCols + j * kLanes);
    }
#pragma GCC unroll 4
    for (int i = 0; i < kTileRows; ++i) {
      const Vec x0 = splat(left[i * kGroup]), x1 = splat(left[i * kGroup + 1]);
#pragma GCC unroll 2
      for (int j = 0; j < kTileVecs; ++j) {
        const Vec a = Sign > 0 ? x0 + w1[j] : x0 - w1[j];
        const Vec b = Sign > 0 ? x1 + w0[j] : x1 - w0[j];
        accumulate<Sign>(sums[i][j], a, b);
      }
    }
#pragma GCC unroll 2
    for (int k = 2; k < 4; ++k) {
      const Vec w[] = {load(right + k * kTileCols), load(right + k * kTileCols + kLanes)};
#pragma GCC unroll 4
      for (int i = 0; i < kTileRows; ++i) {
        const Vec x = splat(left[i * kGroup + k]);
        accumulate<+1>(sums[i][0], x, w[0]);
        accumulate<+1>(sums[i][1], x, w[1]);
      }
    }
  }

  // sum += Sign * a * b, in place and in this order. The loop fills every dispatch slot, and left
  // to itself the compiler reorders it and adds register moves.
  template <int Sign>
  static FUSED_VIT_INLINE void accumulate(Vec& sum, Vec a, Vec b) {
#if defined(__FMA__)
    if constexpr (Sign > 0) {
      asm volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    } else {
      asm volatile("vfnmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    }
#else
    sum += Sign * a * b;
#endif
  }
};

}  // namespace fused_vit::cpu::FUSED_VIT_TIER
