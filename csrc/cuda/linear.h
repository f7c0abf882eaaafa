// A linear layer on the device: its packed weights, and the choice of who multiplies by them.
#pragma once

#include <functional>
#include <optional>

#include "cuda/cublas.h"
#include "cuda/kernels/runtime.h"
#include "model/weights.h"
#include "quant/precision.h"

namespace fused_vit::cuda {

enum class Route { kFastest, kLibrary, kLargeTiles, kSmallTiles };

// What all of a model's linear layers share.
class Context {
 public:
  Context(int device, int capability, Route route);

  // The first of `routes` if the stream is being captured and this shape is new. Otherwise the one
  // that `run` was fastest with, the first time that the shape came.
  Route fastest(const std::array<int, 4>& shape, const std::vector<Route>& routes,
                const std::function<void(Route)>& run, cudaStream_t stream) const;

  const int device;
  const bool tensor_cores;  // sm_80 and newer
  const Route route;
  const Cublas library;

 private:
  mutable std::mutex mutex_;
  mutable std::map<std::array<int, 4>, Route> fastest_;
};

// The left operand of a product.
struct Operand {
  Matrix values;
  float* row_scales;  // int8 only
  int rows;
};

// Where a product may work.
struct Queue {
  void* library_workspace;
  cudaStream_t stream;
};

class DeviceLinear {
 public:
  // With `group` and `group_stride`, each run of `group` outputs starts at a multiple of the
  // stride.
  DeviceLinear(std::shared_ptr<const Context> context, Precision precision,
               const LinearWeights& linear, int group = 1, int group_stride = 1);

  int outputs() const { return outputs_; }  // padded
  bool rotates() const { return bits_ < 16; }
  // Its input's layout, without memory.
  Matrix input() const { return input_; }
  size_t sums_bytes(int rows) const { return sizeof(float) * Cublas::padded_rows(rows) * outputs_; }

  // Leaves 32-bit sums, for the kernel that reads them to finish.
  void multiply(const Operand& in, void* sums, const Queue& queue) const;
  Product product(void* sums, const float* row_scales) const;

  // Whether cuBLASLt can do the whole product with its bias, which add_to needs.
  bool can_add() const { return !scaled_ && !rotates(); }
  // stream += in * weights + bias, for float32 rows of outputs() columns in the workspace.
  void add_to(const Operand& in, float* stream, const Queue& queue) const;

  // out = activation(in * weights + bias), by way of `sums` if it is needed. With `reader`, that
  // is handed the result instead, and `out` may be passed over.
  using Reader = std::function<void(const Product&)>;
  bool needs_sums(const Matrix& out) const;
  void apply(const Operand& in, std::optional<Activation> activation, const Matrix& out, void* sums,
             const Queue& queue, const Reader& reader = nullptr) const;

 private:
  void pack_floats(const LinearWeights& linear, const std::vector<int>& places);
  void pack_codes(const Quantized& quantized, const std::vector<int>& places,
                  std::vector<float>& scale);
  void run_library(const Operand& in, const void* bias, const Matrix& out, bool adds,
                   const Queue& queue) const;
  void run_own(const Operand& in, const Epilogue& epilogue, const Matrix& out, Route route,
               cudaStream_t stream) const;
  void run_best(const Operand& in, int purpose, const std::function<void(Route)>& run,
                cudaStream_t stream) const;
  bool widens() const { return rotates() && input_.type != Type::kInt8; }
  bool suits_library() const { return !rotates() || (!widens() && Cublas::has_sound_int8()); }

  std::shared_ptr<const Context> context_;
  Matrix input_;
  int outputs_, bits_;
  bool scaled_;  // by a layer scale, which cuBLASLt can't apply
  DeviceArray<char> weights_, narrow_bias_;
  DeviceArray<uint32_t> group_scales_;
  DeviceArray<float> scale_, bias_;
};

}  // namespace fused_vit::cuda
