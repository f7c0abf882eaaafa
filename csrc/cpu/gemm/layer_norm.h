// Layer norm, written as the left operand of a product or as plain rows.
#pragma once

#include <algorithm>

#include "base/thread_pool.h"
#include "cpu/gemm/operand_writer.h"
#include "cpu/kernels.h"

namespace fused_vit::cpu::FUSED_VIT_ISA {

// The sum of term(values, valid lanes) over a row, in four chains to hide the adder's latency.
template <class Term>
FUSED_VIT_INLINE Vec sum_row(const float* row, int width, Term term) {
  Vec sums[4] = {};
  int i = 0;
  for (; i + 4 * kLanes <= width; i += 4 * kLanes) {
#pragma GCC unroll 4
    for (int j = 0; j < 4; ++j) sums[j] += term(load(row + i + j * kLanes));
  }
  for (; i < width; i += kLanes)
    sums[0] += keep_first(term(load(row + i, width - i)), width - i, 0);
  return sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

// Calls emit(column, values) along the normalised row; lanes past its end are zero. The variance
// is taken about the mean, since residual streams hold values in the thousands.
template <class Emit>
FUSED_VIT_INLINE void normalize_row(const float* row, int width, const NormView norm, Emit emit) {
  if (norm.weight == nullptr) {
    for (int i = 0; i < width; i += kLanes) emit(i, load(row + i, width - i));
    return;
  }
  const float count = static_cast<float>(width);
  const Vec mean = sum_row(row, width, [](Vec x) { return x; }) / count;
  const float variance =
      sum_row(row, width, [&](Vec x) { return (x - mean) * (x - mean); })[0] / count;
  const float factor = 1 / __builtin_sqrtf(variance + norm.epsilon);
  for (int i = 0; i < width; i += kLanes) {
    const int left = width - i;
    emit(i, (load(row + i, left) - mean) * factor * load(norm.weight + i, left) +
                load(norm.bias + i, left));
  }
}

FUSED_VIT_INLINE const float* row_of(const RowSource& in, int row) {
  return in.data + (int64_t{row / in.count} * in.stride + row % in.count) * in.width;
}

// All the tasks of a run buffer their float rows where the first one does, so those stay in L1.
template <class Engine>
void layer_norm(const RowSource& in, const NormView& norm, const OperandWriter<Engine>& shared,
                int threads) {
  const int all_rows = in.images * in.count;
  const int task_rows = std::min(shared.rows_at_once(), ceil_div(all_rows, threads));
  parallel_runs(threads, ceil_div(all_rows, task_rows), 16, [&](int first, int last, int) {
    const OperandWriter<Engine> out = shared;
    for (int row = first * task_rows; row < last * task_rows; row += task_rows) {
      const int rows = std::min(task_rows, all_rows - row);
      const int slot = out.kBuffersRows ? first * task_rows : row;
      for (int i = 0; i < rows; ++i) {
        normalize_row(row_of(in, row + i), in.width, norm,
                      [&](int k, Vec v) { out.store(slot + i, k, v); });
        out.pad_from(slot + i, round_up(in.width, kLanes));
      }
      out.finish(slot, row, rows);
    }
  });
}

inline void layer_norm(const RowSource& in, const NormView& norm, float* out, int threads) {
  const int rows = in.images * in.count, width = in.width;
  const int task_rows = ceil_div(8192, width);  // about a microsecond
  parallel_for(threads, ceil_div(rows, task_rows), [&](int task, int) {
    for (int row = task * task_rows; row < std::min(rows, (task + 1) * task_rows); ++row) {
      float* const to = out + int64_t{row} * width;
      normalize_row(row_of(in, row), width, norm,
                    [=](int k, Vec v) { store(to + k, v, width - k); });
    }
  });
}

inline void mean_of_tokens(const RowSource& in, float* out, int threads) {
  parallel_for(threads, in.images, [&](int64_t image, int) {
    const int width = in.width;
    const float share = 1.0f / static_cast<float>(in.count);
    float* const to = out + image * width;
    std::memset(to, 0, width * sizeof(float));
    for (int token = 0; token < in.count; ++token) {
      const float* row = in.data + (image * in.stride + token) * width;
      for (int k = 0; k < width; k += kLanes)
        store(to + k, load(to + k, width - k) + load(row + k, width - k) * share, width - k);
    }
  });
}

}  // namespace fused_vit::cpu::FUSED_VIT_ISA
