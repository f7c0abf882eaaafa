// A linear layer on the device: its packed weights, and the choice of who multiplies by them.
#pragma once

#include <functional>
#include <optional>

#include "cuda/context.h"
#include "cuda/hopper/gemm_plan.h"
#include "cuda/kernels/runtime.h"
#include "model/weights.h"
#include "quant/precision.h"

namespace fused_vit::cuda {

// The left operand of a product.
struct Operand {
  Matrix values;
  float* row_scales;  // int8 only
  int rows;
};

// Where a product may work.
struct Queue {
  void* library_workspace;
  void* widened_weights;  // of DeviceLinear::widened_bytes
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
  // Weight-only codes are widened anew for each product, unless our mma kernel takes them.
  size_t widened_bytes() const { return widens() ? input_.bytes(outputs_) : 0; }

  // Leaves 32-bit sums, for the kernel that reads them to finish.
  Product multiply(const Operand& in, void* sums, const Queue& queue) const;

  // Whether one kernel should do the whole product with its epilogue, which add_to needs.
  bool can_add(int rows) const;
  // residual += in * weights + bias, for float32 rows of outputs() columns in the workspace.
  void add_to(const Operand& in, float* residual, const Queue& queue) const;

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

  bool widens() const { return rotates() && input_.type != Type::kInt8; }
  bool on_tensor_cores() const {
    return context_->card.has_tensor_cores() && input_.type != Type::kFloat32;
  }
  bool uses_wgmma() const { return context_->wgmma && on_tensor_cores(); }
  bool suits_library() const { return input_.type != Type::kInt8 || Cublas::has_sound_int8(); }
  bool library_can_finish() const { return !scaled_ && !rotates(); }

  Product product(void* sums, const float* row_scales) const;
  const void* plain_weights(const Queue& queue) const;  // of the input's type
  hopper::GemmPlan wgmma_plan(int rows, bool may_split) const;
  void run_library(const Operand& in, const void* bias, const Matrix& out, bool adds,
                   const Queue& queue) const;
  void run_mma(const Operand& in, const Epilogue& epilogue, const Matrix& out, Route route,
               cudaStream_t stream) const;
  void run_wgmma(const Operand& in, const hopper::GemmPlan& plan, const Epilogue& epilogue,
                 const Matrix& out, bool adds, const Queue& queue) const;
  void run_best(const Operand& in, TimedShape::Purpose purpose,
                const std::function<void(Route)>& run, cudaStream_t stream) const;

  std::shared_ptr<const Context> context_;
  Matrix input_;
  int outputs_, bits_;
  bool scaled_;  // by a layer scale, which cuBLASLt can't apply
  DeviceArray<char> weights_, narrow_bias_;
  DeviceArray<uint32_t> group_scales_;
  DeviceArray<float> scale_, bias_;
};

}  // namespace fused_vit::cuda
