#include "cuda/context.h"

#include <cmath>
#include <limits>
#include <tuple>

#include "cuda/hopper/hopper.h"
#include "cuda/kernels/runtime.h"

namespace fused_vit::cuda {
namespace {

class Event {
 public:
  explicit Event(cudaStream_t stream) {
    check(cudaEventCreate(&event_));
    check(cudaEventRecord(event_, stream));
  }
  Event(const Event&) = delete;
  ~Event() { cudaEventDestroy(event_); }

  float since(const Event& start) const {
    float milliseconds;
    check(cudaEventSynchronize(event_));
    check(cudaEventElapsedTime(&milliseconds, start.event_, event_));
    return milliseconds;
  }

 private:
  cudaEvent_t event_;
};

int attribute_of(int device, cudaDeviceAttr attribute) {
  int value;
  check(cudaDeviceGetAttribute(&value, attribute, device));
  return value;
}

}  // namespace

Card::Card(int device)
    : device(device),
      capability(10 * attribute_of(device, cudaDevAttrComputeCapabilityMajor) +
                 attribute_of(device, cudaDevAttrComputeCapabilityMinor)),
      multiprocessors(attribute_of(device, cudaDevAttrMultiProcessorCount)) {}

bool Card::has_wgmma() const { return capability == 90 && hopper::is_built(); }

// The workspace sizes are those that NVIDIA recommends.
Context::Context(const Card& card, Route route)
    : card(card),
      route(route),
      wgmma(route >= Route::kWgmma),
      library(card.device, card.capability >= 90 ? 32 << 20 : 4 << 20) {}

std::optional<int> Context::forced_tiling() const {
  if (route < Route::kWgmmaLarge) return std::nullopt;
  return static_cast<int>(route) - static_cast<int>(Route::kWgmmaLarge);
}

Route Context::fastest(const TimedShape& shape, const std::vector<Route>& routes,
                       const std::function<void(Route)>& run, cudaStream_t stream) const {
  const std::array<int, 4> key{std::ilogb(shape.rows), shape.depth, shape.outputs, shape.purpose};
  std::lock_guard<std::mutex> lock(mutex_);
  if (const auto known = fastest_.find(key); known != fastest_.end()) return known->second;
  if (is_capturing(stream)) return routes[0];
  constexpr int kRepeats = 3;
  Route best = routes[0];
  float best_time = std::numeric_limits<float>::infinity();
  for (const Route candidate : routes) {
    run(candidate);     // loads its code
    run_pause(stream);  // or a small product would be timed by how fast the host launches it
    const Event start(stream);
    for (int i = 0; i < kRepeats; ++i) run(candidate);
    const float time = Event(stream).since(start);
    if (time < best_time) std::tie(best, best_time) = std::make_pair(candidate, time);
  }
  return fastest_[key] = best;
}

}  // namespace fused_vit::cuda
