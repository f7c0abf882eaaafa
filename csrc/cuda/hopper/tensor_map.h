// TMA's description of an array, and of the boxes in which it is copied. A box that reaches past
// an edge loads zeros there, and stores nothing.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "cuda/kernels/jobs.h"

namespace fused_vit::cuda::hopper {

// [layer][row][column], with strides in elements.
struct Array {
  const void* data;
  Type type;
  int columns, rows;
  int64_t row_stride;
  int layers = 1;
  int64_t layer_stride = 0;
};

// A box's rows have 64 or 128 bytes, and are swizzled over that span in shared memory.
CUtensorMap tensor_map(const Array& array, int box_columns, int box_rows);

}  // namespace fused_vit::cuda::hopper
