#include "cpu/gemm_plan.h"

#include <algorithm>
#include <cmath>

#include "base/arithmetic.h"
#include "base/error.h"
#include "cpu/processor.h"

namespace fused_vit::cpu {
namespace {

// With this many, a thread that starts late or runs slowly delays the others by little.
constexpr int kTasksPerThread = 6;

// The rows that one thread needs, to be busy for longer than it takes to read all the weights.
// AMX gets through rows about three times as fast as the vector unit.
constexpr int kRowsThatRepayWeights = 64, kRowsThatRepayWeightsAsync = 192;

// The rest of L2 is for the current panel, the next one and the results.
constexpr double kShareOfL2ForRows = 0.6;

// Tall blocks use each weight more often, but AMX outruns the L3 cache, so its rows must
// fit L2 with their whole depth.
int most_tiles_in_band(const EngineShape& engine, int padded_depth) {
  const int most = ceil_div(kMaxBlockRows, engine.mr);
  if (!engine.async_multiply) return most;
  const double tile_bytes = 1.0 * engine.mr * padded_depth * engine.value_bytes;
  return std::clamp(static_cast<int>(l2_cache_bytes() * kShareOfL2ForRows / tile_bytes), 1, most);
}

// With enough rows, each thread gets blocks of its own: its rows then stay in its cache from one
// product to the next, which matters most between cores that share no L3. Otherwise a thread's
// share of the result is about square, which reads the least of both operands.
int count_row_bands(const GemmPlan& plan, const EngineShape& engine, int padded_depth,
                    int threads) {
  const int fewest = ceil_div(plan.row_tiles, most_tiles_in_band(engine, padded_depth));
  const int enough_rows =
      engine.async_multiply ? kRowsThatRepayWeightsAsync : kRowsThatRepayWeights;
  if (plan.rows >= enough_rows * threads)
    return std::min(plan.row_tiles, round_up(fewest, threads));
  const float side = std::sqrt(1.0f * plan.rows * plan.panels * plan.nr / threads);
  return std::clamp(static_cast<int>(plan.rows / side), fewest, plan.row_tiles);
}

// As few slices of the depth as fit L1, all of about one size.
int slice_depth(const EngineShape& engine, int padded_depth) {
  if (engine.async_multiply) return padded_depth;  // storing and loading a tile of sums is slow
  const int steps = padded_depth / engine.depth_step;
  const int most_steps = kPanelBytesInL1 / (engine.depth_step * engine.nr * engine.value_bytes);
  return ceil_div(steps, ceil_div(steps, most_steps)) * engine.depth_step;
}

}  // namespace

GemmPlan::GemmPlan(const EngineShape& engine, const GemmSize& size, int threads)
    : mr(engine.mr), nr(engine.nr), rows(size.rows) {
  const int padded_depth = round_up(size.depth, engine.depth_step);
  row_tiles = ceil_div(rows, mr);
  first_panel = size.first_column / nr;
  panels = ceil_div(size.last_column, nr) - first_panel;
  row_bands = count_row_bands(*this, engine, padded_depth, threads);

  const int wanted_tasks = threads > 1 ? kTasksPerThread * threads : 1;
  const int tiles_in_band = ceil_div(row_tiles, row_bands);
  row_splits = std::min(tiles_in_band, ceil_div(wanted_tasks, row_bands * panels));

  kc = slice_depth(engine, padded_depth);
  mc = tiles_in_band * mr;
  nc = std::min(kMaxBlockColumns / nr, panels) * nr;
  tasks = row_bands * panels * row_splits;
  most_tasks_in_run = nc / nr * row_splits;
}

GemmBlock GemmPlan::take_block(int& task, int last_task) const {
  const int band = task / row_splits / panels;
  const int panel = task / row_splits % panels;
  const int split = task % row_splits;
  const auto first_row_of = [&](int some_split) {
    const int64_t index = int64_t{band} * row_splits + some_split;
    return std::min(rows, static_cast<int>(index * row_tiles / (row_bands * row_splits)) * mr);
  };

  // The rest of this panel's splits; or, from a panel's start, several whole panels.
  const int available = last_task - task;
  const int split_count = std::min(available, row_splits - split);
  const int panel_count = split == 0 ? std::clamp(available / row_splits, 1, panels - panel) : 1;
  task += panel_count * split_count;

  GemmBlock block;
  block.first_row = first_row_of(split);
  block.last_row = first_row_of(split + split_count);
  block.first_column = (first_panel + panel) * nr;
  block.last_column = block.first_column + panel_count * nr;
  return block;
}

std::string GemmPlan::to_string() const {
  return join("mr=", mr, " nr=", nr, " kc=", kc, " mc=", mc, " nc=", nc, " row_bands=", row_bands,
              " panels=", panels, " row_splits=", row_splits);
}

}  // namespace fused_vit::cpu
