// The device that an op runs on. All that needs Paddle's CUDA build is here.
#pragma once

#include <optional>

#include "api/paddle/tensors.h"

#if defined(PADDLE_WITH_CUDA)
#include "paddle/phi/backends/gpu/gpu_info.h"  // not cuda_stream.h, which needs glog in Paddle 3.0
#endif

namespace fused_vit {

// The device of some weights, which is the current one while this lives. Paddle's allocations,
// copies and streams take only the kind of device from a place, and its number from the thread.
class Device {
 public:
  explicit Device(const std::vector<Tensor>& weights) {
    if (weights.empty() || !weights.front().initialized()) {
      PADDLE_THROW(common::errors::InvalidArgument("The weights have no values."));
    }
    place_ = weights.front().place();
    if (place_.GetType() == phi::AllocationType::CPU) return;
    if (place_.GetType() != phi::AllocationType::GPU) {
      PADDLE_THROW(common::errors::InvalidArgument(
          "The fused ops run on CPUs and NVIDIA GPUs, but the weights are on %s.",
          place_.DebugString()));
    }
    core_place_.device = place_.GetDeviceId();
#if defined(PADDLE_WITH_CUDA)
    check(fv_require_cuda(FUSED_VIT_PADDLE_CUDA_MAJOR));
    guard_.emplace(core_place_.device);
    core_place_.stream = weights.front().stream();
#else
    // A core without CUDA refuses by itself, and says how to get it.
    if (fv_cuda_version() != 0) {
      PADDLE_THROW(common::errors::InvalidArgument(
          "The weights are on a GPU, but the fused ops could be compiled only for the CPU. "
          "paddle-fused-vit doctor says why."));
    }
#endif
  }

  const phi::Place& place() const { return place_; }
  fv_place core_place() const { return core_place_; }
  bool is_gpu() const { return core_place_.device != FV_CPU; }

  bool is_capturing() const {
    int capturing;
    check(fv_is_capturing(core_place_, &capturing));
    return capturing;
  }

  Tensor empty(int64_t count, DataType dtype) const {
    return fused_vit::empty(count, dtype, place_);
  }

  // An input in host memory is copied here, as for a stock op. A DataLoader's batches are pinned.
  Tensor fetch(const Tensor& input) const {
    if (!input.initialized() || !input.is_dense_tensor() || input.numel() == 0) return input;
    const phi::AllocationType kind = input.place().GetType();
    const bool on_host = kind == phi::AllocationType::CPU || kind == phi::AllocationType::GPUPINNED;
    if (!on_host || kind == place_.GetType()) return input;
    if (is_capturing()) {
      PADDLE_THROW(common::errors::InvalidArgument(
          "A CUDA graph can't capture an input in host memory. Move it to the GPU before."));
    }
    return copy(input, place_);
  }

  Tensor to_host(const Tensor& tensor) const {
    return is_gpu() ? copy(tensor, phi::CPUPlace()) : tensor;
  }

 private:
  // Paddle's blocking copy goes by the default stream, which does not wait for a user's streams.
  Tensor copy(const Tensor& tensor, const phi::Place& to) const {
    const Tensor result = tensor.copy_to(to, /*blocking=*/!is_gpu());
#if defined(PADDLE_WITH_CUDA)
    if (is_gpu()) phi::backends::gpu::GpuStreamSync(static_cast<cudaStream_t>(core_place_.stream));
#endif
    return result;
  }

  phi::Place place_;
  fv_place core_place_{FV_CPU, nullptr};
#if defined(PADDLE_WITH_CUDA)
  std::optional<phi::backends::gpu::GPUDeviceGuard> guard_;
#endif
};

}  // namespace fused_vit
