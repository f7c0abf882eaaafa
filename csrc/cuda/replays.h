// A small batch takes the GPU less time than its launches take the host. So a pass that keeps
// coming with the same shapes and addresses, as a framework's allocator has it, becomes one CUDA
// graph.
#pragma once

#include <list>
#include <mutex>

#include "cuda/hopper/hopper.h"
#include "model/device.h"

namespace fused_vit::cuda {

class Replays {
 public:
  // `work` launches the pass on `stream`.
  void run(const PassKey& key, const std::function<void()>& work, cudaStream_t stream);

 private:
  // A graph costs several plain passes to make, so a pass must first show that it recurs.
  static constexpr int kPlainRuns = 3;
  static constexpr size_t kMostPasses = 32;

  struct Pass {
    PassKey key;
    int64_t runs = 0;
    Replay replay{};
  };

  std::mutex mutex_;
  std::list<Pass> passes_;  // the latest first
};

}  // namespace fused_vit::cuda
