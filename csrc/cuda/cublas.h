// Plain products through cuBLASLt.
#pragma once

#include <cublasLt.h>

#include <algorithm>
#include <array>
#include <map>
#include <mutex>

#include "cuda/kernels/jobs.h"

namespace fused_vit::cuda {

class Cublas {
 public:
  Cublas(int device, size_t workspace_bytes);

  // NVIDIA's release notes admit wrong int8 results in one version.
  static bool has_sound_int8() { return cublasLtGetVersion() != 130000; }

  // Several versions fail or lose the bias on one row. So it is multiplied as two, and each buffer
  // of a product needs room for this many.
  static int padded_rows(int rows) { return std::max(rows, 2); }

  size_t workspace_bytes() const { return workspace_bytes_; }

  // out (+)= left * weights^T + bias. Sums are float32 or int32. `bias` is null, or of out's type.
  void multiply(const Matrix& left, int rows, const void* weights, const void* bias,
                const Matrix& out, bool adds, void* workspace, cudaStream_t stream) const;

 private:
  cublasLtHandle_t handle_;
  size_t workspace_bytes_;
  mutable std::mutex mutex_;
  mutable std::map<std::array<int, 6>, cublasLtMatmulAlgo_t> algorithms_;
};

}  // namespace fused_vit::cuda
