#include "cuda/hopper/tensor_map.h"

#include "cuda/hopper/hopper.h"
#include "cuda/kernels/runtime.h"

namespace fused_vit::cuda::hopper {
namespace {

// Through the runtime, so that the library still loads on a machine that has no driver.
auto find_encoder() {
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                         cudaEnableDefault, nullptr));
  if (!function) throw std::runtime_error("CUDA: the driver has no tensor maps.");
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

}  // namespace

bool is_built() { return true; }

CUtensorMap tensor_map(const Array& array, int box_columns, int box_rows) {
  static const auto encode = find_encoder();
  const size_t bytes = size_of(array.type);
  const CUtensorMapDataType type = bytes == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                                   : bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                                : CU_TENSOR_MAP_DATA_TYPE_FLOAT32;
  const cuuint64_t sizes[] = {cuuint64_t(array.columns), cuuint64_t(array.rows),
                              cuuint64_t(array.layers)};
  const cuuint64_t strides[] = {
      bytes * array.row_stride,
      bytes * (array.layers > 1 ? array.layer_stride : array.row_stride * array.rows)};
  const cuuint32_t box[] = {cuuint32_t(box_columns), cuuint32_t(box_rows), 1};
  const cuuint32_t every_element[] = {1, 1, 1};
  CUtensorMap map;
  const CUresult status =
      encode(&map, type, 3, const_cast<void*>(array.data), sizes, strides, box, every_element,
             CU_TENSOR_MAP_INTERLEAVE_NONE,
             box_columns * bytes == 128 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS)
    throw std::runtime_error(join("CUDA: a tensor map was refused with error ", status, "."));
  return map;
}

}  // namespace fused_vit::cuda::hopper
