// activations x packed weights: the loops that follow a GemmPlan. Each tile goes through the
// epilogue as soon as its sums are complete, while they are still in L1.
#pragma once

#include <algorithm>

#include "base/thread_pool.h"
#include "cpu/gemm/operand_writer.h"
#include "cpu/gemm/weight_panels.h"
#include "cpu/gemm_plan.h"
#include "cpu/kernels.h"

namespace fused_vit::cpu::FUSED_VIT_ISA {

template <class Engine>
class Gemm {
  using Element = typename Engine::Element;
  using Panels = WeightPanels<Engine>;
  static constexpr int kMr = Engine::kTileRows, kNr = Engine::kTileCols;

 public:
  static constexpr EngineShape kShape{kMr, kNr, Panels::kStepDepth,
                                      Engine::kPlanes * sizeof(Element), Engine::kAsyncMultiply};

  Gemm(const Engine& engine, const Operand& in, const PackedWeights& weights)
      : engine_(engine),
        rows_(in.rows),
        depth_(in.depth),
        left_(OperandWriter<Engine>(engine, in).left),
        row_scales_(OperandWriter<Engine>(engine, in).scales),
        weights_(weights) {}

  template <class Epilogue>
  void run(int first_column, int last_column, const Epilogue& epilogue, int threads) const {
    const GemmPlan plan(kShape, {rows_, depth_, first_column, last_column}, threads);
    parallel_runs(threads, plan.tasks, plan.most_tasks_in_run, [&](int task, int last_task, int) {
      while (task < last_task) {
        const GemmBlock block = plan.take_block(task, last_task);
        if (block.first_row == block.last_row) continue;
        if constexpr (Engine::kAsyncMultiply) {
          multiply_overlapped(*this, block, epilogue);
        } else {
          multiply_in_slices(*this, block, plan.kc, epilogue);
        }
      }
    });
  }

 private:
  // For each slice of the depth, for each panel, for each tile: add to the tile's sums. The last
  // slice completes them.
  //
  // This and multiply_overlapped take copies of their arguments, which the compiler can keep in
  // registers because no store can alias them.
  template <class Epilogue>
  static void multiply_in_slices(const Gemm gemm, const GemmBlock block, int kc,
                                 const Epilogue epilogue) {
    struct Buffers {
      // [panel][tile][kMr][kNr]
      alignas(kCacheLine) float sums[round_up(kMaxBlockRows, kMr) * kMaxBlockColumns];
      alignas(kCacheLine) Element widened[kPanelBytesInL1 / sizeof(Element)];
    };
    auto& [block_sums, widened] = on_thread_scratch<Buffers>();
    [[maybe_unused]] const typename Engine::Session session;

    const int row_tiles = ceil_div(block.last_row - block.first_row, kMr);
    const int all_steps = gemm.weights_.steps, slice_steps = kc / Panels::kStepDepth;
    for (int first_step = 0; first_step < all_steps; first_step += slice_steps) {
      const int steps = std::min(slice_steps, all_steps - first_step);
      const int k = first_step * Panels::kStepDepth, depth = steps * Panels::kStepDepth;
      const int groups = depth / Engine::kGroup;
      const bool last_slice = first_step + steps == all_steps;
      float* sums = block_sums;
      for (int column = block.first_column; column < block.last_column; column += kNr) {
        // While the tiles of this panel run, they fetch the weights that come next: of the next
        // panel, of the next slice, or of the next block, which is likely this thread's too.
        const bool last_panel = column + kNr == block.last_column;
        const int next_column = last_panel && !last_slice ? block.first_column : column + kNr;
        const int next_step = !last_panel ? first_step : last_slice ? 0 : first_step + steps;
        Prefetcher next_weights(gemm.weights_.at(next_column, next_step),
                                slice_steps * Panels::kStepBytes, row_tiles * groups);

        const Element* right = gemm.weights_.at(column, first_step);
        if constexpr (Engine::kWidensWeights) {
          gemm.weights_.widen(gemm.engine_, column, first_step, steps, widened);
          right = widened;
        }
        for (int row = block.first_row; row < block.last_row; row += kMr, sums += kMr * kNr) {
          Tile<Element> tile = gemm.tile_at(row, block.last_row, k, depth, right, sums);
          tile.ahead = next_weights.hand_over(groups);
          const int complete_rows = last_slice ? tile.rows : 0;
          for (int i = 0; i < complete_rows; ++i) epilogue.prefetch(row + i, column);
          Engine::multiply(tile);
          for (int i = 0; i < complete_rows; ++i)
            gemm.finish_row(row + i, column, sums + i * kNr, epilogue);
        }
      }
    }
  }

  // For AMX on weights that need no widening. Each tile takes the whole depth at once. Meanwhile
  // the vector units, which would idle, run the epilogue of the previous tile and fetch the next
  // panel.
  template <class Epilogue>
  static void multiply_overlapped(const Gemm gemm, const GemmBlock block, const Epilogue epilogue) {
    alignas(kCacheLine) float both_sums[2][kMr * kNr];
    int turn = 0;
    struct {
      int row, last_row, column;
      const float* sums;
    } previous{};
    const auto finish_previous = [&](int rows) __attribute__((always_inline)) {
      for (; rows > 0 && previous.row < previous.last_row; --rows, previous.sums += kNr)
        gemm.finish_row(previous.row++, previous.column, previous.sums, epilogue);
    };

    const typename Engine::Session session;
    const int row_tiles = ceil_div(block.last_row - block.first_row, kMr);
    const int groups = gemm.left_.groups, rows_per_group = ceil_div(kMr, groups);
    for (int column = block.first_column; column < block.last_column; column += kNr) {
      Prefetcher next_panel(gemm.weights_.at(column + kNr, 0), groups * Panels::kStepBytes,
                            row_tiles * groups);
      for (int row = block.first_row; row < block.last_row; row += kMr, turn ^= 1) {
        const Tile<Element> tile = gemm.tile_at(row, block.last_row, 0, gemm.left_.padded_depth(),
                                                gemm.weights_.at(column, 0), both_sums[turn]);
        Engine::multiply(tile, [&]() __attribute__((always_inline)) {
          next_panel.step();
          finish_previous(rows_per_group);
        });
        previous = {row, row + tile.rows, column, tile.sums};
      }
    }
    finish_previous(kMr);
  }

  // The tile from `row` down, over `depth` values from k on.
  Tile<Element> tile_at(int row, int last_row, int k, int depth, const Element* right,
                        float* sums) const {
    Tile<Element> tile;
    tile.left = left_.at(row, k);
    tile.strip_stride = left_.strip_stride();
    tile.right = right;
    tile.groups = depth / Engine::kGroup;
    tile.rows = std::min(kMr, last_row - row);
    tile.sums = sums;
    tile.sums_stride = kNr;
    tile.accumulate = k > 0;
    return tile;
  }

  // From the engine's sums for one row of a tile to x W * scale + bias, and on to the epilogue.
  template <class Epilogue>
  FUSED_VIT_INLINE void finish_row(int row, int first_column, const float* sums,
                                   const Epilogue& epilogue) const {
    const RowScale row_scale = kScaled<Engine> ? row_scales_[row] : RowScale{};
#pragma GCC unroll 4
    for (int j = 0; j < kNr; j += kLanes) {
      const int column = first_column + j;
      const Vec sum = unscale_row<Engine>(load(sums + j), row_scale, weights_.correction + column);
      epilogue(row, column, sum * load(weights_.scale + column) + load(weights_.bias + column));
    }
  }

  Engine engine_;
  int rows_, depth_;
  Left<Engine> left_;
  RowScale* row_scales_;
  Panels weights_;
};

}  // namespace fused_vit::cpu::FUSED_VIT_ISA
