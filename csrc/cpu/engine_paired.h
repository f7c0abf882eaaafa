// float32 products above the FMA units' peak, for cores whose adders would otherwise idle.
//
// Winograd (1968) gets two products from one multiplication and two additions:
//     x0 w0 + x1 w1 =  (x0 + w1)(x1 + w0) - x0 x1 - w0 w1
//                   = -(x0 - w1)(x1 - w0) + x0 x1 + w0 w1
// The last two terms depend on the row alone and on the column alone, so their totals, the
// "excess", are worked out once and taken off in the epilogue. Pairs take turns with plain
// FMAs, which loads both kinds of pipe: 16 steps of the depth in the time of 11 or 12. The two
// forms alternate too, so that the excess stays small when all of a row has one sign.
//
// x + w loses the smaller of the two unless they are of a size. So each row and each column is
// first scaled by a power of two, which is exact, to a mean square near 1.
#pragma once

#include "cpu/engine_fma.h"

namespace fused_vit::cpu::FUSED_VIT_TIER {

// On AVX2, 8 sums, 4 weights, 2 activations and 2 temporaries fill the 16 registers. On AVX-512,
// 16 sums are enough to hide the latency, and 197 rows waste less on strips of 8 than of 12.
struct PairedEngine : FloatFormat<kLanes == 16 ? 8 : 4, 2> {
  static constexpr bool kPaired = true;

  // Attention uses its operands too few times to repay balancing them.
  FmaEngine for_attention() const {
    FmaEngine engine;
    engine.precision = precision;
    return engine;
  }

  static void multiply(const Tile<float>& tile) {
    if (tile.rows <= kTileRows / 2) return multiply_rows<kTileRows / 2>(tile);
    multiply_rows<kTileRows>(tile);
  }

  static RowTerms balance_row(const Left<PairedEngine>& left, int row) {
    constexpr int kStep = Left<PairedEngine>::kGroupElements, kVecs = kGroup / kLanes;
    float* const first = left.at(row, 0);
    float* const end = first + left.strip_stride();
    Vec squares{}, products{};
    for (float* at = first; at < end; at += kStep) {
      Vec group_squares{};
      for (int v = 0; v < kVecs; ++v)
        group_squares += load(at + v * kLanes) * load(at + v * kLanes);
      squares += group_squares;
    }
    const Vec size = size_of(sum_lanes(squares), left.padded_depth());
    const Vec factor = reciprocal(size);
    const Vec signs = tabulate([](int k) { return static_cast<float>(pair_sign(k)); }, Lanes{});
    for (float* at = first; at < end; at += kStep) {
      Vec group_products{};
      for (int v = 0; v < kVecs; ++v) {  // on AVX2 both halves of a group have the same signs
        const Vec x = load(at + v * kLanes) * factor;
        store(at + v * kLanes, x);
        group_products += x * next_lanes(x, Lanes{});
      }
      products += group_products;
    }
    return {sum_lanes(products * signs)[0], size[0]};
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
    for (int k = 0; k < depth; ++k) {
      if (const float sign = pair_sign(k % kGroup)) total += sign * load(at(k)) * load(at(k + 1));
    }
    store(scale, load(scale) * size);
    store(excess, total);
  }

 private:
  // The form of the pair that starts at step k of a group, or 0 if none does.
  static constexpr int pair_sign(int k) {
    constexpr int kPeriod = kLanes == 16 ? 3 : 4;
    return k % kPeriod != 0 || k + 1 == kGroup ? 0 : k / kPeriod % 2 ? -1 : +1;
  }

  template <int... Lane>
  static FUSED_VIT_INLINE Vec next_lanes(Vec v, std::integer_sequence<int, Lane...>) {
    return shuffle<(Lane + 1) % kLanes...>(v, v);
  }

  // The power of two nearest the root mean square. 0 for zeros, whose products are then exactly 0.
  static Vec size_of(Vec squares, int count) {
    const Bits exponent = bit_cast<Bits>(squares / static_cast<float>(count)) >> 23 & 0xff;
    return squares == 0.0f ? Vec{} : bit_cast<Vec>((exponent + 128) / 2 << 23);
  }

  static Vec reciprocal(Vec size) { return size == 0.0f ? Vec{} : 1.0f / size; }

  template <int Rows>
  __attribute__((noinline)) static void multiply_rows(const Tile<float>& tile) {
    Vec sums[Rows][kTileVecs] = {};
    const float* left = tile.left;
    const float* right = tile.right;
    for (int group = tile.groups; group > 0; --group) {
      add_steps<0>(left, right, sums);
      left += kStripRows * kGroup;
      right += kGroup * kTileCols;
    }
    store_sums(tile, sums);
  }

  // Steps K and up of one group.
  template <int K, int Rows>
  static FUSED_VIT_INLINE void add_steps(const float* left, const float* right,
                                         Vec (&sums)[Rows][kTileVecs]) {
    constexpr int kSign = pair_sign(K), kSteps = kSign == 0 ? 1 : 2;
    Vec w[kSteps][kTileVecs];
#pragma GCC unroll 4
    for (int j = 0; j < kSteps * kTileVecs; ++j) {
      w[j / kTileVecs][j % kTileVecs] = load(right + K * kTileCols + j * kLanes);
    }
#pragma GCC unroll 8
    for (int i = 0; i < Rows; ++i) {
      const Scalar x0 = scalar(left[i * kGroup + K]),
                   x1 = scalar(left[i * kGroup + K + kSteps - 1]);
#pragma GCC unroll 2
      for (int j = 0; j < kTileVecs; ++j) {
        if constexpr (kSign == 0) {
          add_scaled(sums[i][j], w[0][j], x0);
        } else {
          add_pair<kSign>(sums[i][j], w[1][j], x0, w[0][j], x1);
        }
      }
    }
    if constexpr (K + kSteps < kGroup) add_steps<K + kSteps>(left, right, sums);
  }

  // sum += w * x, and sum += Sign * (w1 + Sign * x0) * (w0 + Sign * x1). The loop fills every
  // dispatch slot, and left to itself the compiler reorders it and adds register moves.
#if defined(__AVX512F__)
  // A 512-bit broadcast into a register takes an adder's turn; one inside an instruction is free.
  using Scalar = const float&;
  static FUSED_VIT_INLINE Scalar scalar(const float& x) { return x; }
#define FUSED_VIT_WITH_SCALAR(op) op " %2%{1to16%}, %1, %0"
#define FUSED_VIT_SCALAR "m"
#else
  using Scalar = Vec;
  static FUSED_VIT_INLINE Scalar scalar(float x) { return splat(x); }
#define FUSED_VIT_WITH_SCALAR(op) op " %2, %1, %0"
#define FUSED_VIT_SCALAR "v"
#endif

#if defined(__FMA__)
  static FUSED_VIT_INLINE void add_scaled(Vec& sum, Vec w, Scalar x) {
    asm volatile(FUSED_VIT_WITH_SCALAR("vfmadd231ps") : "+v"(sum) : "v"(w), FUSED_VIT_SCALAR(x));
  }

  template <int Sign>
  static FUSED_VIT_INLINE void add_pair(Vec& sum, Vec w1, Scalar x0, Vec w0, Scalar x1) {
    Vec a, b;
    if constexpr (Sign > 0) {
      asm volatile(FUSED_VIT_WITH_SCALAR("vaddps") : "=v"(a) : "v"(w1), FUSED_VIT_SCALAR(x0));
      asm volatile(FUSED_VIT_WITH_SCALAR("vaddps") : "=v"(b) : "v"(w0), FUSED_VIT_SCALAR(x1));
      asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    } else {
      asm volatile(FUSED_VIT_WITH_SCALAR("vsubps") : "=v"(a) : "v"(w1), FUSED_VIT_SCALAR(x0));
      asm volatile(FUSED_VIT_WITH_SCALAR("vsubps") : "=v"(b) : "v"(w0), FUSED_VIT_SCALAR(x1));
      asm volatile("vfnmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    }
  }
#else
  static FUSED_VIT_INLINE void add_scaled(Vec& sum, Vec w, Scalar x) { sum += w * x; }

  template <int Sign>
  static FUSED_VIT_INLINE void add_pair(Vec& sum, Vec w1, Scalar x0, Vec w0, Scalar x1) {
    constexpr float kSign = Sign;
    sum += kSign * (w1 + kSign * x0) * (w0 + kSign * x1);
  }
#endif
};

}  // namespace fused_vit::cpu::FUSED_VIT_TIER
