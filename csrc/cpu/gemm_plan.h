// How one product is blocked for the caches and divided among threads. The names are BLIS's:
//
//                  nc
//            ┌──────────────┐        A tile is mr x nr sums, which stay in registers.
//            │ nr           │        A panel is nr columns of the weights, over the whole depth.
//       ┌    ├────┬────┬────┤        A block is up to mc rows and nc columns of the result. It is
//       │ mr │tile│    │    │        one thread's, which takes the depth kc at a time: kc of a
//       panel
//    mc │    ├────┼────┼────┤        stay in L1 for all the block's rows, and kc of those rows stay
//       │    │    │    │    │        in L2 for all its panels.
//       └    └────┴────┴────┘
#pragma once

#include <string>

namespace fused_vit::cpu {

constexpr int kMaxBlockRows = 272;     // so that ViT's 257 tokens are one block
constexpr int kMaxBlockColumns = 128;  // the sums of a block then take 140 KB, well inside L2
constexpr int kPanelBytesInL1 = 16
                                << 10;  // half of the smallest L1, with the rest for rows and sums

// What a plan needs to know of an engine; see engines/contract.h.
struct EngineShape {
  int mr, nr;
  int depth_step;   // kc is a multiple of this
  int value_bytes;  // of one value of an operand, as it is multiplied
  bool async_multiply;
};

// out[:rows, first_column:last_column] = in[:rows, :depth] * weights
struct GemmSize {
  int rows, depth, first_column, last_column;
};

// Of the result. It starts on a tile's corner.
struct GemmBlock {
  int first_row, last_row, first_column, last_column;
};

// The rows are cut into `row_blocks` blocks. Where that gives the threads too few tasks, each is
// cut again into `row_splits`, of which a few may be empty. A task is one split times one panel.
// Tasks are numbered [row block][panel][split], so that neighbours share both operands.
struct GemmPlan {
  GemmPlan(const EngineShape& engine, const GemmSize& size, int threads);

  // Joins as many of the tasks from `task` up to `last_task` as form a rectangle, and moves `task`
  // past them.
  GemmBlock take_block(int& task, int last_task) const;

  std::string to_string() const;

  int mr, nr, kc, mc, nc;
  int rows, row_tiles, first_panel, panels;
  int row_blocks, row_splits;
  int tasks, tasks_in_block;
};

}  // namespace fused_vit::cpu
