// activations x packed weights, with the epilogue applied to each tile while it is in L1.
#pragma once

#include <algorithm>

#include "cpu/activation.h"
#include "cpu/kernels.h"
#include "cpu/panels.h"
#include "cpu/processor.h"
#include "cpu/row_writer.h"
#include "cpu/thread_pool.h"

namespace fused_vit::cpu::FUSED_VIT_TIER {

// Epilogues take the finished values of kLanes columns of a row.
struct StoreRows {
  FUSED_VIT_INLINE void prefetch(int row, int column) const {
    __builtin_prefetch((target.residual ? target.residual : target.data) + row * target.stride +
                       column);
  }

  FUSED_VIT_INLINE void operator()(int row, int column, Vec value) const {
    const int64_t at = row * target.stride + column;
    if (target.residual) value += load(target.residual + at, width - column);
    store(target.data + at, value, width - column);
  }

  RowTarget target;
  int width;
};

template <class Engine, Vec (*Activate)(Vec)>
struct StoreOperand {
  FUSED_VIT_INLINE void prefetch(int, int) const {}

  FUSED_VIT_INLINE void operator()(int row, int column, Vec value) const {
    if (Engine::kTileCols > Engine::kGroup && column >= out.left.padded_depth()) return;
    out.store(row, column, Activate(value));
  }

  RowWriter<Engine> out;
};

template <class Engine>
class Gemm {
 public:
  using Element = typename Engine::Element;

  Gemm(const Engine& engine, const Operand& in, const PackedLinear& linear)
      : engine_(engine),
        rows_(in.rows),
        left_(RowWriter<Engine>(engine, in).left),
        row_terms_(RowWriter<Engine>(engine, in).terms),
        weights_(linear) {}

  // Rows are cut into blocks, and those into parts, of which a few may be empty. A piece is one
  // part times one panel of weights, in the order [block][panel][part], so that neighbouring pieces
  // share both operands.
  template <class Epilogue>
  void run(int first_column, int last_column, const Epilogue& epilogue, int threads) const {
    constexpr int kPiecesPerThread = 6;
    const int first_panel = first_column / kCols;
    const int panels = ceil_div(last_column, kCols) - first_panel;
    const int tiles = ceil_div(rows_, kRows), blocks = count_row_blocks(tiles, panels, threads);
    const int wanted = threads > 1 ? kPiecesPerThread * threads : 1;
    const int parts = std::min(ceil_div(tiles, blocks), ceil_div(wanted, blocks * panels));
    const auto start_of = [&](int64_t block, int part) {
      const int tile = static_cast<int>((block * parts + part) * tiles / (blocks * parts));
      return std::min(rows_, tile * kRows);
    };
    const auto run_pieces = [&](int piece, int last_piece, int) {
      while (piece < last_piece) {
        const int block = piece / parts / panels, panel = piece / parts % panels,
                  part = piece % parts;
        const int left = last_piece - piece, some_parts = std::min(left, parts - part);
        const int some_panels = part == 0 ? std::clamp(left / parts, 1, panels - panel) : 1;
        const int column = (first_panel + panel) * kCols;
        const Block area{start_of(block, part), start_of(block, part + some_parts), column,
                         column + some_panels * kCols};
        piece += some_panels * some_parts;
        if (area.row_tiles() == 0) continue;
        if constexpr (Engine::kRunsBesideVectors) {
          multiply_overlapped(*this, area, epilogue);
        } else {
          multiply_in_slices(*this, area, epilogue);
        }
      }
    };
    parallel_runs(threads, blocks * panels * parts, kMaxPanels * parts, run_pieces);
  }

 private:
  static constexpr int kRows = Engine::kTileRows, kCols = Engine::kTileCols;
  static constexpr int kMaxBlockTiles = ceil_div(272, kRows);  // 257 tokens are one block
  static constexpr int kMaxPanels = 128 / kCols;

  struct Block {
    int first_row, last_row, first_column, last_column;

    int row_tiles() const { return ceil_div(last_row - first_row, kRows); }
  };

  // Tall blocks use each weight more often, but an engine that outruns the L3 cache needs them to
  // fit L2. With enough rows to repay reading all the weights, each thread gets blocks of its own:
  // its rows then stay in its cache from one product to the next, which matters most between cores
  // that share no L3. Otherwise a thread's share is about square, which reads the least.
  int count_row_blocks(int tiles, int panels, int threads) const {
    int most_tiles = kMaxBlockTiles;
    if constexpr (Engine::kRunsBesideVectors) {
      const size_t tile_bytes =
          left_.elements(Engine::kTileRows, left_.padded_depth()) * sizeof(Element);
      most_tiles =
          std::clamp(static_cast<int>(l2_cache_bytes() * 3 / 5 / tile_bytes), 1, most_tiles);
    }
    constexpr int kEnoughRows = Engine::kRunsBesideVectors ? 192 : 64;
    const int fewest = ceil_div(tiles, most_tiles);
    if (rows_ >= kEnoughRows * threads) return std::min(tiles, round_up(fewest, threads));
    const float side = __builtin_sqrtf(1.0f * rows_ * panels * kCols / threads);
    return std::clamp(static_cast<int>(rows_ / side), fewest, tiles);
  }

  Tile<Element> tile_at(int row, int last_row, int k, int depth, const Element* right,
                        float* sums) const {
    return {left_.at(row, k),
            left_.strip_stride(),
            right,
            depth / Engine::kGroup,
            std::min(kRows, last_row - row),
            sums,
            kCols,
            k > 0};
  }

  // The depth goes in slices: a panel's slice stays in L1 for all rows, and the rows' slice in L2
  // for all panels. Both loops take their arguments as copies, which stores can't alias.
  template <class Epilogue>
  static void multiply_in_slices(const Gemm gemm, const Block block, const Epilogue epilogue) {
    constexpr int kSliceBytes = 16 << 10, kDepth = Panels<Engine>::kBlockDepth;
    constexpr int kSliceBlocks = kSliceBytes / (kDepth * kCols * sizeof(Element));
    struct Buffers {
      alignas(kCacheLine) float sums[kMaxPanels * kMaxBlockTiles * kRows * kCols];
      alignas(kCacheLine) Element widened[kSliceBytes / sizeof(Element)];
    };
    auto& [all_sums, widened] = on_thread_scratch<Buffers>();
    [[maybe_unused]] const typename Engine::Session session;
    const int blocks = gemm.weights_.blocks,
              slice = ceil_div(blocks, ceil_div(blocks, kSliceBlocks));
    for (int first = 0; first < blocks; first += slice) {
      const int count = std::min(slice, blocks - first);
      const int groups = count * kDepth / Engine::kGroup;
      const bool last_slice = first + count == blocks;
      float* sums = all_sums;
      for (int column = block.first_column; column < block.last_column; column += kCols) {
        // After the last slice comes the next panel, which is likely this thread's too.
        const bool wraps = column + kCols == block.last_column;
        const int next_column = wraps && !last_slice ? block.first_column : column + kCols;
        const int next_first = !wraps ? first : last_slice ? 0 : first + count;
        Prefetcher ahead(gemm.weights_.at(next_column, next_first),
                         slice * Panels<Engine>::kBlockBytes, block.row_tiles() * groups);
        const Element* right = gemm.weights_.at(column, first);
        if constexpr (Engine::kWidensWeights) {
          gemm.weights_.widen(gemm.engine_, column, first, count, widened);
          right = widened;
        }
        for (int row = block.first_row; row < block.last_row; row += kRows, sums += kRows * kCols) {
          Tile<Element> tile =
              gemm.tile_at(row, block.last_row, first * kDepth, count * kDepth, right, sums);
          const int finished_rows = last_slice ? tile.rows : 0;
          tile.ahead = ahead.hand_over(groups);
          for (int i = 0; i < finished_rows; ++i) epilogue.prefetch(row + i, column);
          Engine::multiply(tile);
          for (int i = 0; i < finished_rows; ++i) {
            gemm.finish_row(row + i, column, sums + i * kCols, epilogue);
          }
        }
      }
    }
  }

  // Each tile takes the whole depth at once. Meanwhile the vector units, which would idle, run the
  // epilogue of the tile before and fetch the next panel.
  template <class Epilogue>
  static void multiply_overlapped(const Gemm gemm, const Block block, const Epilogue epilogue) {
    alignas(kCacheLine) float both_sums[2][kRows * kCols];
    int turn = 0;
    struct {
      int row, last_row, column;
      const float* sums;
    } before{};
    const auto finish_rows = [&](int count) __attribute__((always_inline)) {
      for (; count > 0 && before.row < before.last_row; --count, before.sums += kCols) {
        gemm.finish_row(before.row++, before.column, before.sums, epilogue);
      }
    };

    const typename Engine::Session session;
    const int groups = gemm.left_.groups, rows_per_group = ceil_div(kRows, groups);
    for (int column = block.first_column; column < block.last_column; column += kCols) {
      Prefetcher ahead(gemm.weights_.at(column + kCols, 0), groups * Panels<Engine>::kBlockBytes,
                       block.row_tiles() * groups);
      for (int row = block.first_row; row < block.last_row; row += kRows, turn ^= 1) {
        const Tile<Element> tile = gemm.tile_at(row, block.last_row, 0, gemm.left_.padded_depth(),
                                                gemm.weights_.at(column, 0), both_sums[turn]);
        Engine::multiply(tile, [&]() __attribute__((always_inline)) {
          ahead.step();
          finish_rows(rows_per_group);
        });
        before = {row, row + tile.rows, column, tile.sums};
      }
    }
    finish_rows(kRows);
  }

  template <class Epilogue>
  FUSED_VIT_INLINE void finish_row(int row, int first_column, const float* sums,
                                   const Epilogue& epilogue) const {
    const RowTerms terms = kScales<Engine> ? row_terms_[row] : RowTerms{};
#pragma GCC unroll 4
    for (int j = 0; j < Engine::kTileCols; j += kLanes) {
      const int column = first_column + j;
      const Vec sum = apply_terms<Engine>(load(sums + j), terms, weights_.excess + column);
      epilogue(row, column, sum * load(weights_.scale + column) + load(weights_.bias + column));
    }
  }

  Engine engine_;
  int rows_;
  Left<Engine> left_;
  RowTerms* row_terms_;
  Panels<Engine> weights_;
};

}  // namespace fused_vit::cpu::FUSED_VIT_TIER
