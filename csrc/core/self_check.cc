#include "core/self_check.h"

#include <cmath>
#include <list>
#include <random>

namespace fused_vit::self_check {
namespace {

// 65 tokens: several blocks of queries and of keys on either device, the last nearly empty.
constexpr int kDim = 128, kHidden = 192, kImages = 2, kPatch = 8, kSide = 8 * kPatch;

class TinyModel {
 public:
  TinyModel() {
    add("cls_token", {1, 1, kDim}, 1);
    add("patch_embed.proj.weight", {kDim, 1, kPatch, kPatch}, 0.2f);
    add_layer("blocks.0.norm1", {kDim}, 1);
    add_layer("blocks.0.attn.qkv", {kDim, 3 * kDim}, 0.3f);
    add_layer("blocks.0.attn.proj", {kDim, kDim}, 0.2f);
    add_layer("blocks.0.norm2", {kDim}, 1);
    add_layer("blocks.0.mlp.fc1", {kDim, kHidden}, 0.2f);
    add_layer("blocks.0.mlp.fc2", {kHidden, kDim}, 0.2f);
    pixels = draw(kImages * kSide * kSide, 1);
  }

  std::unique_ptr<Model> build(std::unique_ptr<Backend> backend, Precision precision) const {
    Description description("format=1 heads=2 scale=0.125 epsilon=1e-6 activation=gelu");
    NamedWeights weights(names_, tensors_.data(), static_cast<int>(tensors_.size()),
                         weight_bits(precision));
    return make_encoder(description, weights, std::move(backend));
  }

  std::vector<float> pixels;

 private:
  std::vector<float> draw(size_t count, float reach) {
    std::vector<float> values(count);
    for (float& value : values)
      value = std::uniform_real_distribution<float>(-reach, reach)(random_);
    return values;
  }

  void add(const std::string& name, const Shape& shape, float reach) {
    fv_tensor& tensor = tensors_.emplace_back(make_tensor(nullptr, FV_FLOAT32, shape));
    tensor.data = values_.emplace_back(draw(element_count(tensor), reach)).data();
    names_ += (names_.empty() ? "" : ",") + name;
  }

  void add_layer(const std::string& name, const Shape& shape, float reach) {
    add(name + ".weight", shape, reach);
    add(name + ".bias", {shape.back()}, 0.5f);
  }

  std::minstd_rand random_;
  std::string names_;
  std::vector<fv_tensor> tensors_;
  std::list<std::vector<float>> values_;
};

const TinyModel& tiny() {
  static const TinyModel model;
  return model;
}

// Relative L2. Two kernels round at different points, so they agree only to the precision's error.
double tolerance(Precision precision) {
  if (precision == Precision::kFp32) return 1e-5;
  if (precision == Precision::kBf16x3) return 1e-4;
  if (precision == Precision::kInt8) return 3e-2;  // twice what a sound device gives
  return precision == Precision::kFp16 ? 3e-3 : 2e-2;
}

}  // namespace

std::unique_ptr<Model> build(std::unique_ptr<Backend> backend, Precision precision) {
  return tiny().build(std::move(backend), precision);
}

fv_call call() {
  fv_call call{};
  call.input = make_tensor(tiny().pixels.data(), FV_FLOAT32, {kImages, 1, kSide, kSide});
  call.threads = 1;
  return call;
}

std::vector<float> run_on_host(const Model& model) {
  const fv_plan plan = model.plan(call());
  std::vector<char> workspace(plan.workspace_bytes);
  std::vector<float> output(kImages * plan.shape[1] * kDim, NAN);
  model.run(call(), output.data(), workspace.data(), workspace.size());
  return output;
}

// By token, so that a wrong corner can't hide among right ones.
std::optional<double> mismatch(const std::vector<float>& actual, const std::vector<float>& expected,
                               Precision precision) {
  for (size_t token = 0; token < expected.size(); token += kDim) {
    double difference = 0, size = 0;
    for (size_t i = token; i < token + kDim; ++i) {
      difference += std::pow(actual[i] - expected[i], 2);
      size += std::pow(expected[i], 2);
    }
    const double error = std::sqrt(difference / size);
    if (!(error <= tolerance(precision))) return error;
  }
  return std::nullopt;
}

}  // namespace fused_vit::self_check
