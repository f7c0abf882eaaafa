// How a product is divided among an H100's multiprocessors. It follows from the shape alone, so
// nothing is timed and results repeat.
#pragma once

#include <algorithm>
#include <optional>

#include "cuda/kernels/jobs.h"

namespace fused_vit::cuda::hopper {

constexpr int kStepBytes = 128;  // of each row in one step of the depth: the span of TMA's swizzle

struct Tiling {
  int rows, columns;
  int cluster;      // blocks side by side, which share the loading of their rows
  int consumers;    // warpgroups; two take turns, so one's epilogue runs under the other's product
  int stages;       // steps in shared memory
  int step_cycles;  // the tensor cores' time, or L2's where that is longer
};

// The first fills a consumer's registers with sums. The last fills the card from one image, and
// leaves half of the shared memory for the next kernel to start in.
constexpr Tiling kTilings[] = {
    {192, 128, 2, 2, 4, 800},
    {128, 128, 2, 2, 5, 570},
    {64, 96, 2, 1, 5, 380},
};
constexpr int kTilingCount = sizeof kTilings / sizeof(Tiling);

// With few rows there are too few tiles, so the depth is split too. Each part leaves its own sums
// for the next kernel to add, in a fixed order.
constexpr int rows_of_all_parts(int rows) {
  constexpr int kRowsThatFillTheCard = 2048;
  return std::max(rows, std::min(Product::kMostParts * rows, kRowsThatFillTheCard));
}

struct GemmShape {
  int rows, outputs, depth_bytes;
  bool may_split;
};

struct GemmPlan {
  int tiling;  // in kTilings
  int parts;
  int blocks;
};

GemmPlan plan_gemm(const GemmShape& shape, int multiprocessors, std::optional<int> forced_tiling);

}  // namespace fused_vit::cuda::hopper
