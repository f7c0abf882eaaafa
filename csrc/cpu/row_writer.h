// The left operand of a product, while a kernel writes it: store() each row, then finish() it.
#pragma once

#include <algorithm>

#include "core/quantize.h"
#include "cpu/kernels.h"
#include "cpu/operands.h"
#include "cpu/thread_pool.h"

namespace fused_vit::cpu::FUSED_VIT_TIER {

// Hadamard butterflies between lanes.
template <int Distance = kLanes / 2>
FUSED_VIT_INLINE Vec mix_lanes(Vec v) {
  const Vec signs = tabulate([](int lane) { return lane & Distance ? -1.0f : 1.0f; }, Lanes{});
  v = v * signs + swap_lanes<Distance>(v, Lanes{});
  if constexpr (Distance > 1) return mix_lanes<Distance / 2>(v);
  return v;
}

constexpr int kBlockVecs = kRotationBlock / kLanes;

FUSED_VIT_INLINE void rotate(const float* from, Vec (&block)[kBlockVecs]) {
#pragma GCC unroll 16
  for (int i = 0; i < kBlockVecs; ++i) {
    const Vec signs = tabulate([=](int lane) { return rotation_sign(i * kLanes + lane); }, Lanes{});
    block[i] = mix_lanes(load(from + i * kLanes) * signs);
  }
#pragma GCC unroll 4
  for (int distance = 1; distance < kBlockVecs; distance *= 2) {
#pragma GCC unroll 16
    for (int i = 0; i < kBlockVecs; ++i) {
      if (i & distance) continue;
      const Vec a = block[i], b = block[i + distance];
      block[i] = a + b;
      block[i + distance] = a - b;
    }
  }
}

// Memory: [the engine's Left][RowTerms for each row][float rows, where they wait to be rotated]
template <class Engine>
class RowWriter {
 public:
  static constexpr bool kRotates = Engine::kWeightBits != 0;
  static constexpr bool kNeedsFinish = kRotates || Engine::kPaired;

  static size_t bytes(int rows, int depth) {
    return left_bytes(rows, depth) + terms_bytes(rows) +
           (kRotates ? sizeof(float) * rows * staged_stride(depth) : 0);
  }

  RowWriter(const Engine& engine, const Operand& operand)
      : left(operand.data, padded(operand.depth)),
        terms(reinterpret_cast<RowTerms*>(static_cast<char*>(operand.data) +
                                          left_bytes(operand.rows, operand.depth))),
        engine_(engine),
        rows_(operand.rows),
        staged_(reinterpret_cast<float*>(terms) + terms_bytes(operand.rows) / sizeof(float)),
        stride_(staged_stride(operand.depth)) {}

  // `k` is a multiple of kLanes, unless the engine rotates; only then does `count` matter.
  FUSED_VIT_INLINE void store(int row, int k, Vec v, int count = kLanes) const {
    if constexpr (kRotates) {
      FUSED_VIT_TIER::store(staged_ + row * stride_ + k, v, count);
    } else {
      engine_.store_left(left.at(row, k), v);
    }
  }

  FUSED_VIT_INLINE void pad_from(int row, int k) const {
    for (; k < left.padded_depth(); k += kLanes) store(row, k, Vec{}, left.padded_depth() - k);
  }

  FUSED_VIT_INLINE void finish(int row) const {
    if constexpr (Engine::kPaired) terms[row] = Engine::balance_row(left, row);
    if constexpr (kRotates) finish_rotated(row, row);
  }

  // For a row that was stored as row `slot`: one slot that is reused stays in the cache.
  void finish_rotated(int slot, int row) const {
    const Engine engine = engine_;
    const Left<Engine> to = left;
    float* const values = staged_ + slot * stride_;
    Vec peak{}, poison{};
    for (int k = 0; k < to.padded_depth(); k += kRotationBlock) {
      Vec block[kBlockVecs];
      rotate(values + k, block);
      poison += block[0] * 0;  // a NaN or infinity anywhere in the block has reached every lane
#pragma GCC unroll 16
      for (int i = 0; i < kBlockVecs; ++i) {
        if constexpr (Engine::kInteger) {
          FUSED_VIT_TIER::store(values + k + i * kLanes, block[i]);
          peak = at_least(peak, magnitude(block[i]));
        } else {
          engine.store_left(to.at(row, k + i * kLanes), block[i]);
        }
      }
    }
    if constexpr (Engine::kInteger) {
      peak = at_least(max_lanes(peak), splat(1e-30f));
      const float largest = Engine::largest_code(to.padded_depth());
      terms[row] = {0, peak[0] / largest + poison[0]};
      const Vec factor = largest / peak;
      auto* at = to.at(row, 0);
      for (int k = 0; k < to.padded_depth(); k += Engine::kGroup, at += to.kGroupElements) {
#pragma GCC unroll 16
        for (int i = 0; i < Engine::kGroup; i += kLanes)
          engine.store_left(at + i, load(values + k + i) * factor);
      }
    }
  }

  // For kernels that write columns, not rows.
  void finish_all(int threads) const {
    if constexpr (kNeedsFinish) {
      constexpr int kRows = 4;
      parallel_for(threads, ceil_div(rows_, kRows), [&](int piece, int) {
        for (int row = piece * kRows; row < std::min(rows_, (piece + 1) * kRows); ++row)
          finish(row);
      });
    }
  }

  const Left<Engine> left;
  RowTerms* const terms;

 private:
  static int padded(int depth) { return kRotates ? round_up(depth, kRotationBlock) : depth; }
  static size_t left_bytes(int rows, int depth) {
    return round_up(Left<Engine>::elements(rows, padded(depth)) * sizeof(typename Engine::Element),
                    kCacheLine);
  }
  static size_t terms_bytes(int rows) { return round_up(rows * sizeof(RowTerms), kCacheLine); }
  // An odd number of cache lines, so that a column spreads over all cache sets.
  static size_t staged_stride(int depth) { return padded(depth) + kCacheLine / sizeof(float); }

  Engine engine_;
  int rows_;
  float* staged_;
  size_t stride_;
};

}  // namespace fused_vit::cpu::FUSED_VIT_TIER
