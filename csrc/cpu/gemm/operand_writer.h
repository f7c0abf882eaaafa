// The left operand of a product, while a kernel writes it: store() each row, then finish() it.
#pragma once

#include <algorithm>

#include "base/thread_pool.h"
#include "cpu/engines/scaling.h"
#include "cpu/kernels.h"
#include "quant/codes.h"

namespace fused_vit::cpu::FUSED_VIT_ISA {

constexpr int kBlockVecs = kRotationBlock / kLanes;

// Hadamard butterflies between lanes, a level at a time so that the vectors' latencies overlap.
template <int Distance = kLanes / 2>
FUSED_VIT_INLINE void lane_butterflies(Vec (&block)[kBlockVecs]) {
  const Vec signs = tabulate([](int lane) { return lane & Distance ? -1.0f : 1.0f; }, Lanes{});
#pragma GCC unroll 16
  for (Vec& v : block) v = v * signs + swap_lanes<Distance>(v, Lanes{});
  if constexpr (Distance > 1) lane_butterflies<Distance / 2>(block);
}

FUSED_VIT_INLINE void rotate(Vec (&block)[kBlockVecs]) {
#pragma GCC unroll 16
  for (int i = 0; i < kBlockVecs; ++i)
    block[i] *= tabulate([=](int lane) { return rotation_sign(i * kLanes + lane); }, Lanes{});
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
  lane_butterflies(block);
}

// Memory: [the engine's Left][RowScale for each row][float rows]
//
// A rotation or a conversion to integers needs a whole row. For such engines store() only buffers
// floats, and finish() converts them.
template <class Engine>
class OperandWriter {
 public:
  static constexpr bool kRotates = Engine::kWeightBits != 0;
  static constexpr bool kBuffersRows = kRotates || Engine::kInteger;

  static size_t bytes(int rows, int depth) {
    return left_bytes(rows, depth) + scales_bytes(rows) +
           (kBuffersRows ? sizeof(float) * rows * float_row_stride(depth) : 0);
  }

  OperandWriter(const Engine& engine, const Operand& operand)
      : left(operand.data, padded(operand.depth)),
        scales(reinterpret_cast<RowScale*>(static_cast<char*>(operand.data) +
                                           left_bytes(operand.rows, operand.depth))),
        engine_(engine),
        rows_(operand.rows),
        float_rows_(reinterpret_cast<float*>(scales) + scales_bytes(operand.rows) / sizeof(float)),
        stride_(float_row_stride(operand.depth)) {}

  // `k` is a multiple of kLanes, unless the engine rotates; only then does `count` matter.
  FUSED_VIT_INLINE void store(int row, int k, Vec v, int count = kLanes) const {
    if constexpr (kBuffersRows) {
      FUSED_VIT_ISA::store(float_rows_ + row * stride_ + k, v, count);
    } else {
      engine_.store_left(left.at(row, k), v);
    }
  }

  FUSED_VIT_INLINE void pad_from(int row, int k) const {
    for (; k < left.padded_depth(); k += kLanes) store(row, k, Vec{}, left.padded_depth() - k);
  }

  FUSED_VIT_INLINE void prefetch(int row, int k) const {
    __builtin_prefetch(
        kBuffersRows ? static_cast<void*>(float_rows_ + row * stride_ + k) : left.at(row, k), 1);
  }

  // How many rows finish() should take, so that their floats stay in L1 from measuring to encoding.
  int rows_at_once() const { return std::clamp(4096 / left.padded_depth(), 1, kLanes); }

  // Completes `rows` rows from `first_row` on. Their buffered floats were stored as rows `slot` and
  // up, which lets a caller use the same few over and over.
  FUSED_VIT_INLINE void finish(int slot, int first_row, int rows) const {
    if constexpr (kBuffersRows || kScaled<Engine>) finish_rows(*this, slot, first_row, rows);
  }

  // For kernels that write a few columns of many rows at a time, once they have written them all.
  void finish_all(int threads) const {
    if constexpr (kBuffersRows || kScaled<Engine>) {
      const int rows = rows_at_once();
      parallel_runs(threads, ceil_div(rows_, rows), 4, [&](int first, int last, int) {
        for (int row = first * rows; row < last * rows; row += rows)
          finish(row, row, std::min(rows, rows_ - row));
      });
    }
  }

  const Left<Engine> left;
  RowScale* const scales;

 private:
  static constexpr int kBlock = kRotates ? kRotationBlock : Engine::kGroup;

  static void finish_rows(const OperandWriter writer, int slot, int first_row, int rows) {
    constexpr int kGroupStride = kBuffersRows ? Engine::kGroup : Left<Engine>::kGroupElements;
    const Left<Engine> to = writer.left;
    const auto row_at = [&](int i) __attribute__((always_inline)) {
      if constexpr (kBuffersRows) {
        return writer.float_rows_ + (slot + i) * writer.stride_;
      } else {
        return to.at(first_row + i, 0);
      }
    };
    Extent extents[kLanes];
    for (int row = 0; row < rows; ++row) {
      float* values = row_at(row);
      Extent extent{};
      for (int k = 0; k < to.padded_depth();
           k += kBlock, values += kBuffersRows ? kBlock : kGroupStride) {
        Vec block[kBlock / kLanes];
#pragma GCC unroll 16
        for (int i = 0; i < kBlock / kLanes; ++i) block[i] = load(values + i * kLanes);
        if constexpr (kRotates) rotate(block);
        extent.add(block);
#pragma GCC unroll 16
        for (int i = 0; i < kBlock / kLanes; ++i) {
          if constexpr (!kScaled<Engine>) {
            writer.engine_.store_left(to.at(first_row + row, k + i * kLanes), block[i]);
          } else if constexpr (kRotates) {
            FUSED_VIT_ISA::store(values + i * kLanes, block[i]);
          }
        }
      }
      extents[row] = extent;
    }
    if constexpr (kScaled<Engine>) {
      scale_rows(writer.engine_, rows, row_at, kGroupStride,
                 extent_of_rows(rows, [&](int i) { return extents[i]; }), to, first_row,
                 writer.scales);
    }
  }

  static int padded(int depth) { return round_up(depth, kBlock); }
  static size_t left_bytes(int rows, int depth) {
    return round_up(Left<Engine>::elements(rows, padded(depth)) * sizeof(typename Engine::Element),
                    kCacheLine);
  }
  static size_t scales_bytes(int rows) { return round_up(rows * sizeof(RowScale), kCacheLine); }
  // An odd number of cache lines, so that a column spreads over all cache sets.
  static size_t float_row_stride(int depth) { return padded(depth) + kCacheLine / sizeof(float); }

  Engine engine_;
  int rows_;
  float* float_rows_;
  size_t stride_;
};

}  // namespace fused_vit::cpu::FUSED_VIT_ISA
