// The CUDA runtime, with exceptions and owners.
#pragma once

#include <cuda_runtime.h>

#include <functional>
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

// While any thread captures a graph, calls such as a free would spoil it. In this scope they don't.
class BesideCaptures {
 public:
  BesideCaptures() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  BesideCaptures(const BesideCaptures&) = delete;
  ~BesideCaptures() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

// A model can be collected while another is being captured.
struct Free {
  void operator()(void* memory) const {
    const BesideCaptures scope;
    cudaFree(memory);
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
  // Both need sm_90. A kernel that overlaps may start before the previous one has ended, and calls
  // wait_for_previous_kernel before it touches anything but weights.
  int cluster = 1;
  bool overlaps = false;
};

// Queues some work on a stream, as often as it is called.
using Replay = std::function<void(cudaStream_t)>;

// While one is active on a thread, it gets that thread's launches, and nothing runs.
class Recorder {
 public:
  static inline thread_local Recorder* active = nullptr;

  virtual void add(void* kernel, const Grid& grid, const void* job) = 0;
  virtual void add(const Replay& call) = 0;  // for work that does not go through launch()

 protected:
  ~Recorder() = default;
};

template <class Job>
void launch(void (*kernel)(Job), const Grid& grid, cudaStream_t stream, const Job& job) {
  if (grid.shared_bytes > kDefaultSharedBytes) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               static_cast<int>(grid.shared_bytes)));
  }
  if (Recorder::active) return Recorder::active->add(reinterpret_cast<void*>(kernel), grid, &job);
  cudaLaunchConfig_t config{};
  config.gridDim = grid.blocks;
  config.blockDim = dim3(grid.threads);
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = stream;
  cudaLaunchAttribute attributes[2];
  config.attrs = attributes;
  if (grid.cluster > 1) {
    cudaLaunchAttribute& cluster = attributes[config.numAttrs++];
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  }
  if (grid.overlaps) {
    cudaLaunchAttribute& overlap = attributes[config.numAttrs++];
    overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    overlap.val.programmaticStreamSerializationAllowed = 1;
  }
  check(cudaLaunchKernelEx(&config, kernel, job));
}

}  // namespace fused_vit::cuda
