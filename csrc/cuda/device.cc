// A GPU as a device.
#include "cuda/device.h"

#include "cuda/primitives.h"
#include "cuda/replays.h"
#include "model/executor.h"

namespace fused_vit::cuda {
namespace {

class GpuDevice final : public Device<GpuTypes> {
 public:
  GpuDevice(std::shared_ptr<const Context> context, Precision precision)
      : context_(std::move(context)), precision_(precision) {}

  std::string name() const override {
    return join("gpu", context_->card.device, " route", static_cast<int>(context_->route), " ",
                name_of(precision_));
  }

  // Over 100 images of ViT-B, whose products fill any card. The rows are the most that cuBLASLt
  // 13.0 takes in int8.
  PassLimits limits(int) const override { return {size_t{512} << 20, 1 << 16}; }

  DeviceLinear pack(const LinearWeights& weights, LinearRole role, int head_size) const override {
    const bool exact = role == LinearRole::kHead ||
                       (role == LinearRole::kPatchEmbedding && precision_ == Precision::kBf16x3);
    if (exact) return {context_, Precision::kFp32, weights};
    if (role == LinearRole::kQkv)
      return {context_, precision_, weights, head_size, padded_head_size(head_size)};
    return {context_, precision_, weights};
  }

  DeviceFloats store(const std::vector<float>& values) const override { return upload(values); }

  size_t scratch_bytes(const Layer<GpuTypes>& layer, const LayerArguments<GpuTypes>& arguments,
                       int threads) const override {
    GpuPrimitives counter(*context_, arguments, {threads});
    LayerArguments<GpuTypes> copy = arguments;
    layer.forward(counter, copy);
    return counter.scratch_bytes();
  }

  void run(const Layer<GpuTypes>& layer, LayerArguments<GpuTypes>& arguments,
           const Resources& resources) const override {
    GpuPrimitives primitives(*context_, arguments, resources);
    layer.forward(primitives, arguments);
  }

  void run_pass(const PassKey& key, const std::function<void()>& layers,
                const Resources& resources) const override {
    const OnDevice on_device(context_->card.device);
    const auto stream = static_cast<cudaStream_t>(resources.cuda_stream);
    if (!context_->wgmma || is_capturing(stream)) return layers();
    replays_.run(key, layers, stream);
  }

 private:
  std::shared_ptr<const Context> context_;  // its layers can outlive it, in other models
  Precision precision_;
  mutable Replays replays_;
};

}  // namespace

std::unique_ptr<Model> make_unchecked_model(const ModelSource& source, Precision precision,
                                            const Card& card, Route route) {
  const OnDevice on_device(card.device);
  const auto context = std::make_shared<const Context>(card, route);
  return std::make_unique<Executor<GpuTypes>>(std::make_unique<GpuDevice>(context, precision),
                                              source);
}

}  // namespace fused_vit::cuda
