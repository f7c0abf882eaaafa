// Each kind of layer, written once over a device's primitives. Its constructor packs its weights.
#pragma once

#include <cmath>

#include "model/device.h"

namespace fused_vit {

// What a layer's constructor packs with.
template <class Types>
struct Packer {
  const Device<Types>& device;
  LayerWeights& weights;

  typename Types::Linear linear(const LinearSpec& spec, LinearRole role, int head_size = 0) const {
    return device.pack(weights.linear(spec), role, head_size);
  }
};

class PackedNorm {
 public:
  template <class Types>
  PackedNorm(const std::optional<NormSpec>& spec, const Packer<Types>& packer) {
    if (!spec) return;
    weight_ = packer.device.store(packer.weights.floats(spec->weight, spec->dim));
    bias_ = packer.device.store(packer.weights.floats(spec->bias, spec->dim));
    epsilon_ = spec->epsilon;
  }

  NormView view() const { return {weight_.get(), bias_.get(), epsilon_}; }

 private:
  DeviceFloats weight_, bias_;
  float epsilon_ = 0;
};

template <class Types>
class EmbedLayer final : public Layer<Types> {
 public:
  EmbedLayer(const EmbedSpec& spec, const Packer<Types>& packer)
      : projection_(packer.linear(spec.projection, LinearRole::kPatchEmbedding)),
        prefix_(packer.device.store(prefix_without_bias(spec, packer.weights))),
        prefix_tokens_(static_cast<int>(spec.prefix.size())),
        patch_size_(spec.patch_size) {}

  void forward(Primitives<Types>& device, LayerArguments<Types>& a) const override {
    const Patches patches{a.images, a.positions, patch_size_, prefix_tokens_, prefix_.get()};
    const auto pixels = device.gather_patches(patches, projection_, a.out);
    device.multiply_add(pixels, projection_, /*residual=*/&a.out, a.out);
  }

 private:
  // Prefix tokens go through the projection as rows of zeros, which adds the bias back.
  static std::vector<float> prefix_without_bias(const EmbedSpec& spec,
                                                const LayerWeights& weights) {
    const int dim = spec.projection.outputs;
    const std::vector<float> bias = weights.floats(spec.projection.bias, dim);
    std::vector<float> prefix;
    for (const WeightIndex index : spec.prefix) {
      const std::vector<float> token = weights.floats(index, dim);
      for (int i = 0; i < dim; ++i) prefix.push_back(token[i] - bias[i]);
    }
    return prefix;
  }

  typename Types::Linear projection_;
  DeviceFloats prefix_;
  int prefix_tokens_, patch_size_;
};

template <class Types>
class AttentionLayer final : public Layer<Types> {
 public:
  AttentionLayer(const AttentionSpec& spec, const Packer<Types>& packer)
      : heads_(spec.heads),
        head_size_(spec.qkv.inputs / spec.heads),
        scale_(spec.scale),
        residual_(spec.residual),
        norm_(spec.norm, packer),
        qkv_(packer.device.pack(qkv_weights(spec, packer.weights), LinearRole::kQkv, head_size_)),
        projection_(packer.linear(spec.projection, LinearRole::kAttentionOutput, head_size_)),
        score_bias_(packer.device.store(packer.weights.score_bias(spec))) {}

  void forward(Primitives<Types>& device, LayerArguments<Types>& a) const override {
    AttentionOptions options{};
    options.heads = heads_;
    options.head_size = head_size_;
    options.queries = a.keep.count;
    options.scale = scale_;
    options.score_bias = score_bias_.get();

    const auto qkv = device.project_qkv(a.in, norm_.view(), qkv_, options);
    const auto attended = device.attend(qkv, options, projection_);
    const Stream<Types>* residual = residual_ ? &a.in : nullptr;
    if (residual_ && options.queries < a.in.tokens) {
      device.normalize(a.in, a.keep, NormView{}, a.out);  // copies the tokens that stay
      residual = &a.out;
    }
    device.multiply_add(attended, projection_, residual, a.out);
  }

 private:
  static LinearWeights qkv_weights(const AttentionSpec& spec, const LayerWeights& weights) {
    LinearWeights qkv = weights.linear(spec.qkv);
    qkv.bias = weights.qkv_bias(spec);
    return qkv;
  }

  int heads_, head_size_;
  float scale_;
  bool residual_;
  PackedNorm norm_;
  typename Types::Linear qkv_, projection_;
  DeviceFloats score_bias_;
};

template <class Types>
class FfnLayer final : public Layer<Types> {
 public:
  FfnLayer(const FfnSpec& spec, const Packer<Types>& packer)
      : activation_(spec.activation),
        residual_(spec.residual),
        norm_(spec.norm, packer),
        fc1_(packer.linear(spec.fc1, LinearRole::kFfn)),
        fc2_(packer.linear(spec.fc2, LinearRole::kFfn)) {}

  void forward(Primitives<Types>& device, LayerArguments<Types>& a) const override {
    const auto normed = device.normalize(a.in, norm_.view(), fc1_);
    const auto hidden = device.multiply(normed, fc1_, activation_, fc2_);
    device.multiply_add(hidden, fc2_, residual_ ? &a.in : nullptr, a.out);
  }

 private:
  Activation activation_;
  bool residual_;
  PackedNorm norm_;
  typename Types::Linear fc1_, fc2_;
};

// Without a norm it copies, which is all that `output` and a `pool` without a mean do.
template <class Types>
class NormLayer final : public Layer<Types> {
 public:
  NormLayer(const std::optional<NormSpec>& spec, const Packer<Types>& packer)
      : norm_(spec, packer) {}

  void forward(Primitives<Types>& device, LayerArguments<Types>& a) const override {
    device.normalize(a.in, a.keep, norm_.view(), a.out);
  }

 private:
  PackedNorm norm_;
};

template <class Types>
class MeanLayer final : public Layer<Types> {
 public:
  void forward(Primitives<Types>& device, LayerArguments<Types>& a) const override {
    device.mean(a.in, a.keep, a.out);
  }
};

template <class Types>
class LinearLayer final : public Layer<Types> {
 public:
  LinearLayer(const LinearSpec& spec, const Packer<Types>& packer)
      : linear_(packer.linear(spec, LinearRole::kHead)) {}

  void forward(Primitives<Types>& device, LayerArguments<Types>& a) const override {
    device.multiply_add(device.normalize(a.in, NormView{}, linear_), linear_, nullptr, a.out);
  }

 private:
  typename Types::Linear linear_;
};

// batch_norm, tanh, normalize and average.
template <class Types>
class RowFunctionLayer final : public Layer<Types> {
 public:
  explicit RowFunctionLayer(RowFunction::Kind kind) : kind_(kind) {}

  RowFunctionLayer(const BatchNormSpec& spec, const Packer<Types>& packer)
      : kind_(RowFunction::kScaleAndShift) {
    const auto floats = [&](WeightIndex index) { return packer.weights.floats(index, spec.dim); };
    std::vector<float> scale = floats(spec.weight), shift = floats(spec.bias);
    const std::vector<float> mean = floats(spec.mean), variance = floats(spec.variance);
    for (int i = 0; i < spec.dim; ++i) {
      scale[i] /= std::sqrt(variance[i] + spec.epsilon);
      shift[i] -= mean[i] * scale[i];
    }
    scale_ = packer.device.store(scale);
    shift_ = packer.device.store(shift);
  }

  void forward(Primitives<Types>& device, LayerArguments<Types>& a) const override {
    device.map_rows(a.in, {kind_, scale_.get(), shift_.get()}, a.other, a.out);
  }

 private:
  RowFunction::Kind kind_;
  DeviceFloats scale_, shift_;
};

// The layer for each kind of spec, for std::visit.
template <class Types>
struct LayerFactory {
  using Result = std::shared_ptr<const Layer<Types>>;

  Result operator()(const EmbedSpec& spec) const { return make<EmbedLayer>(spec, packer); }
  Result operator()(const AttentionSpec& spec) const { return make<AttentionLayer>(spec, packer); }
  Result operator()(const FfnSpec& spec) const { return make<FfnLayer>(spec, packer); }
  Result operator()(const NormSpec& spec) const { return make<NormLayer>(spec, packer); }
  Result operator()(const PoolSpec& spec) const {
    return spec.mean ? make<MeanLayer>() : make<NormLayer>(std::nullopt, packer);
  }
  Result operator()(const LinearSpec& spec) const { return make<LinearLayer>(spec, packer); }
  Result operator()(const BatchNormSpec& spec) const {
    return make<RowFunctionLayer>(spec, packer);
  }
  Result operator()(TanhSpec) const { return make<RowFunctionLayer>(RowFunction::kTanh); }
  Result operator()(NormalizeSpec) const {
    return make<RowFunctionLayer>(RowFunction::kUnitLength);
  }
  Result operator()(AverageSpec) const { return make<RowFunctionLayer>(RowFunction::kAverage); }
  Result operator()(OutputSpec) const { return make<NormLayer>(std::nullopt, packer); }
  // These only ever give another view of a result, which the schedule sees to.
  Result operator()(FlattenSpec) const { return nullptr; }
  Result operator()(ResumeSpec) const { return nullptr; }

  template <template <class> class Kind, class... Arguments>
  static Result make(const Arguments&... arguments) {
    return std::make_shared<Kind<Types>>(arguments...);
  }

  Packer<Types> packer;
};

}  // namespace fused_vit
