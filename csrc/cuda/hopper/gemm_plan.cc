#include "cuda/hopper/gemm_plan.h"

#include <limits>

#include "base/arithmetic.h"

namespace fused_vit::cuda::hopper {

// Rough rates: of one warpgroup, and of the whole card's L2.
constexpr int kEpilogueValuesPerCycle = 8, kPartValuesPerCycle = 400;

GemmPlan plan_gemm(const GemmShape& shape, int multiprocessors, std::optional<int> forced_tiling) {
  const int steps = ceil_div(shape.depth_bytes, kStepBytes);
  GemmPlan best{};
  double least_cycles = std::numeric_limits<double>::infinity();
  for (int index = 0; index < kTilingCount; ++index) {
    if (index != forced_tiling.value_or(index)) continue;
    const Tiling& tiling = kTilings[index];
    const int clusters = std::max(1, multiprocessors / tiling.cluster);
    for (int parts = 1; parts <= (shape.may_split ? Product::kMostParts : 1); ++parts) {
      if (steps % parts != 0 || parts * shape.rows > rows_of_all_parts(shape.rows)) continue;
      const int units = ceil_div(shape.rows, tiling.rows) * parts *
                        ceil_div(shape.outputs, tiling.columns * tiling.cluster);
      // The last epilogue has no product to hide under. Each part is written, and read again.
      const double cycles =
          1.0 * ceil_div(units, clusters) * (steps / parts) * tiling.step_cycles +
          tiling.rows * tiling.columns / kEpilogueValuesPerCycle +
          (parts > 1) * parts * (1.0 * shape.rows * shape.outputs / kPartValuesPerCycle);
      if (cycles < least_cycles) {
        least_cycles = cycles;
        best = {index, parts, std::min(units, clusters) * tiling.cluster};
      }
    }
  }
  return best;
}

}  // namespace fused_vit::cuda::hopper
