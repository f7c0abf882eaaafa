// Plain products through cuBLASLt.
#pragma once

#include <cublasLt.h>

#include <array>
#include <map>
#include <mutex>

#include "cuda/kernels.h"

namespace fused_vit::cuda {

class Library {
 public:
  explicit Library(size_t workspace_bytes);
  Library(const Library&) = delete;
  ~Library();

  size_t workspace_bytes() const { return workspace_bytes_; }

  // out = left * weights^T + bias. Sums are float32 or int32. `bias` is null, or of out's type.
  void multiply(const Matrix& left, int rows, const void* weights, const void* bias,
                const Matrix& out, void* workspace, cudaStream_t stream) const;

 private:
  cublasLtHandle_t handle_;
  size_t workspace_bytes_;
  mutable std::mutex mutex_;
  mutable std::map<std::array<int, 6>, cublasLtMatmulAlgo_t> algorithms_;
};

}  // namespace fused_vit::cuda
