#include "model/self_check.h"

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
    layers_ << "\nlayer=embed channels=1 patch_size=" << kPatch << " dim=" << kDim;
    add_weight("prefix", {1, 1, kDim}, 1);
    add_weight("weight", {kDim, 1, kPatch, kPatch}, 0.2f);
    layers_ << "\nlayer=attention heads=2 scale=0.125 residual=1 dim=" << kDim;
    add_norm();
    add_linear("qkv", kDim, 3 * kDim, 0.3f);
    add_linear("projection", kDim, kDim, 0.2f);
    layers_ << "\nlayer=ffn activation=gelu residual=1 dim=" << kDim << " hidden=" << kHidden;
    add_norm();
    add_linear("fc1", kDim, kHidden, 0.2f);
    add_linear("fc2", kHidden, kDim, 0.2f);
    layers_ << "\nlayer=norm epsilon=1e-6 dim=" << kDim;  // so that the last add can wait for it
    add_weight("weight", {kDim}, 1);
    layers_ << "\nlayer=output name=tokens";
    pixels = draw(kImages * kSide * kSide, 1);
  }

  ModelSource source(Precision precision) const {
    const std::string text = join("format=", kFormat, " precision=", name_of(precision),
                                  " weights=", names_, layers_.str());
    return {Program(text, tensors_), {tensors_}};
  }

  std::vector<float> pixels;

 private:
  std::vector<float> draw(size_t count, float reach) {
    std::vector<float> values(count);
    for (float& value : values)
      value = std::uniform_real_distribution<float>(-reach, reach)(random_);
    return values;
  }

  void add_weight(const std::string& key, const Shape& shape, float reach) {
    layers_ << " " << key << "=" << tensors_.size();
    names_ += (names_.empty() ? "" : ",") + key;
    fv_tensor& tensor = tensors_.emplace_back(make_tensor(nullptr, FV_FLOAT32, shape));
    tensor.data = values_.emplace_back(draw(element_count(tensor), reach)).data();
  }

  void add_norm() {
    layers_ << " norm.epsilon=1e-6 norm.dim=" << kDim;
    add_weight("norm.weight", {kDim}, 1);
    add_weight("norm.bias", {kDim}, 0.5f);
  }

  void add_linear(const std::string& part, int inputs, int outputs, float reach) {
    layers_ << " " << part << ".inputs=" << inputs << " " << part << ".outputs=" << outputs;
    add_weight(part + ".weight", {inputs, outputs}, reach);
    add_weight(part + ".bias", {outputs}, 0.5f);
  }

  std::minstd_rand random_;
  std::ostringstream layers_;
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

ModelSource source(Precision precision) { return tiny().source(precision); }

fv_call call() {
  fv_call call{};
  call.input = make_tensor(tiny().pixels.data(), FV_FLOAT32, {kImages, 1, kSide, kSide});
  call.threads = 1;
  return call;
}

std::vector<float> run_on_host(const Model& model) {
  const Model::Plan plan = model.plan(call());
  std::vector<char> workspace(plan.workspace_bytes);
  std::vector<float> output(kImages * plan.schedule.outputs[0].floats(), NAN);
  float* const outputs[] = {output.data()};
  model.run(plan, call(), outputs, workspace.data(), workspace.size());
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
