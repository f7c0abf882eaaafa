// The CUDA runtime, with exceptions and owners.
#pragma once

#include <cuda_runtime.h>

#include <memory>
#include <new>
#include <vector>

#include "base/error.h"

namespace fused_vit::cuda {

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next call would report it again
  if (status == cudaErrorMemoryAllocation) throw std::bad_alloc();
  throw std::runtime_error(join("CUDA: ", cudaGetErrorString(status), "."));
}

// Makes a device current, and leaves the caller's as it was.
class OnDevice {
 public:
  explicit OnDevice(int device) : device_(device) {
    check(cudaGetDevice(&before_));
    if (device_ != before_) check(cudaSetDevice(device_));
  }
  OnDevice(const OnDevice&) = delete;
  ~OnDevice() {
    if (device_ != before_) cudaSetDevice(before_);
  }

 private:
  int device_, before_;
};

// A model can be collected while another is being captured, which a plain free would spoil.
struct Free {
  void operator()(void* memory) const {
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    cudaThreadExchangeStreamCaptureMode(&mode);
    cudaFree(memory);
    cudaThreadExchangeStreamCaptureMode(&mode);
  }
};

template <class T>
using DeviceArray = std::unique_ptr<T, Free>;

template <class T>
DeviceArray<T> allocate(size_t count) {
  void* memory = nullptr;
  if (count != 0) check(cudaMalloc(&memory, count * sizeof(T)));
  return DeviceArray<T>(static_cast<T*>(memory));
}

// Both are done when they return, for every stream. A copy from pageable memory alone is not.
inline void copy(void* to, const void* from, size_t bytes, cudaStream_t stream = nullptr) {
  if (bytes != 0) check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream));
  check(cudaStreamSynchronize(stream));
}

template <class T>
DeviceArray<T> upload(const std::vector<T>& values) {
  DeviceArray<T> array = allocate<T>(values.size());
  copy(array.get(), values.data(), values.size() * sizeof(T));
  return array;
}

inline bool is_capturing(cudaStream_t stream) {
  cudaStreamCaptureStatus status;
  check(cudaStreamIsCapturing(stream, &status));
  return status != cudaStreamCaptureStatusNone;
}

constexpr size_t kDefaultSharedBytes = 48 << 10;

struct Grid {
  dim3 blocks;
  int threads;
  size_t shared_bytes = 0;
};

template <class Job>
void launch(void (*kernel)(Job), const Grid& grid, cudaStream_t stream, const Job& job) {
  if (grid.shared_bytes > kDefaultSharedBytes) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               static_cast<int>(grid.shared_bytes)));
  }
  cudaLaunchConfig_t config{};
  config.gridDim = grid.blocks;
  config.blockDim = dim3(grid.threads);
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = stream;
  check(cudaLaunchKernelEx(&config, kernel, job));
}

}  // namespace fused_vit::cuda
