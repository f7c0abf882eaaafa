// How one product is blocked for the caches and divided among threads. The names are BLIS's:
//
//                    nc
//             ┌──────────────┐
//               nr
//        ┌    ┌────┬────┬────┐
//        │ mr │tile│    │    │
//     mc │    ├────┼────┼────┤   one block of the result
//        │    │    │    │    │
//        └    └────┴────┴────┘
//
// A tile's sums stay in registers. A panel is nr columns of the weights. One thread takes a block's
// depth kc at a time: that slice of a panel stays in L1 for all the rows, and that slice of the
// rows stays in L2 for all the panels.
#pragma once

#include <string>

namespace fused_vit::cpu {

constexpr int kMaxBlockRows = 272;     // so that ViT's 257 tokens are one block
constexpr int kMaxBlockColumns = 128;  // the sums of a block then take 140 KB, well inside L2
// Half of the smallest L1, which leaves the rest for rows and sums.
constexpr int kPanelBytesInL1 = 16 << 10;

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

// The rows are cut into `row_bands` bands of up to mc. Where that gives the threads too few tasks,
// each is cut again into `row_splits`, of which a few may be empty. A task is one split times one
// panel. Tasks are numbered [band][panel][split], so that neighbours share both operands.
struct GemmPlan {
  GemmPlan(const EngineShape& engine, const GemmSize& size, int threads);

  // Joins as many of the tasks from `task` up to `last_task` as form a rectangle, and moves `task`
  // past them. Pass no more than `most_tasks_in_run`: that is what keeps a block within nc.
  GemmBlock take_block(int& task, int last_task) const;

  std::string to_string() const;

  int mr, nr, kc, mc, nc;
  int rows, row_tiles, first_panel, panels;
  int row_bands, row_splits;
  int tasks, most_tasks_in_run;
};

}  // namespace fused_vit::cpu
