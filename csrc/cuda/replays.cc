#include "cuda/replays.h"

#include <algorithm>

namespace fused_vit::cuda {

void Replays::run(const PassKey& key, const std::function<void()>& work, cudaStream_t stream) {
  {
    std::lock_guard<std::mutex> lock(mutex_);
    const auto known = std::find_if(passes_.begin(), passes_.end(),
                                    [&](const Pass& pass) { return pass.key == key; });
    if (known == passes_.end()) {
      passes_.push_front({key});
      if (passes_.size() > kMostPasses) passes_.pop_back();
    } else {
      passes_.splice(passes_.begin(), passes_, known);
    }
    Pass& pass = passes_.front();
    if (pass.runs++ == kPlainRuns) pass.replay = hopper::record(work);
    if (pass.replay) return pass.replay(stream);
  }
  work();
}

}  // namespace fused_vit::cuda
