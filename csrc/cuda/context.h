// What all of a model's layers share on a GPU: the card, and the choice of who multiplies.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "cuda/cublas.h"

namespace fused_vit::cuda {

enum class Route {
  kTimed,       // whichever of the next three is fastest, for each shape
  kLibrary,     // cuBLASLt, and a pass for the epilogue
  kLargeTiles,  // our mma kernel
  kSmallTiles,
  kWgmma,       // cuda/hopper's kernels, with whichever of the next three suits each shape
  kWgmmaLarge,  // hopper::kTilings, in their order
  kWgmmaMedium,
  kWgmmaSmall
};
constexpr const char* kRouteNames[] = {
    "cuda",       "cuda-library",     "cuda-large-tiles",  "cuda-small-tiles",
    "cuda-wgmma", "cuda-wgmma-large", "cuda-wgmma-medium", "cuda-wgmma-small"};

struct Card {
  explicit Card(int device);

  bool has_tensor_cores() const { return capability >= 80; }  // of the kind that we use
  bool has_wgmma() const;                                     // and this build has the kernels

  int device, capability, multiprocessors;
};

// A product whose routes are timed.
struct TimedShape {
  enum Purpose { kSums, kOperand, kActivatedOperand };
  int rows, depth, outputs;
  Purpose purpose;
};

class Context {
 public:
  Context(const Card& card, Route route);

  std::optional<int> forced_tiling() const;

  // The first of `routes` if the stream is being captured and this shape is new. Otherwise the one
  // that `run` was fastest with, the first time that the shape came with about as many rows.
  Route fastest(const TimedShape& shape, const std::vector<Route>& routes,
                const std::function<void(Route)>& run, cudaStream_t stream) const;

  const Card card;
  const Route route;
  const bool wgmma;  // whether cuda/hopper's kernels run
  const Cublas library;

 private:
  mutable std::mutex mutex_;
  mutable std::map<std::array<int, 4>, Route> fastest_;
};

}  // namespace fused_vit::cuda
