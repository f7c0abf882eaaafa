// One layer's weights in host memory, on their way to being packed.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "model/program.h"
#include "quant/codes.h"

namespace fused_vit {

// The caller's tensors, by WeightIndex.
struct WeightSource {
  std::vector<fv_tensor> tensors;
  std::function<std::vector<char>(const fv_tensor&)> download{};  // unless they are on the host
};

// y = (x W) * scale + bias, for a device to pack. It points into its LayerWeights.
struct LinearWeights {
  int inputs, outputs;
  fv_tensor weight;          // [inputs, outputs], or for a convolution [outputs, inputs...]
  std::vector<float> scale;  // layer scale stays out of W, where float16 would underflow
  std::vector<float> bias;
  std::optional<Quantized> quantized;  // if it is there, it stands for `weight`

  // W[input, first : first + count]
  void read(int input, int first, int count, float* out) const;
};

class LayerWeights {
 public:
  LayerWeights(const Program& program, const LayerSpec& layer, const WeightSource& source);

  const fv_tensor& operator[](WeightIndex index) const { return tensors_.at(index); }
  // From now on the weight has these values. The caller's tensor stays as it is.
  void replace(WeightIndex index, std::unique_ptr<float[]> values);

  // For kNoWeight, `size` times `if_absent`.
  std::vector<float> floats(WeightIndex index, int size, float if_absent = 0) const;
  LinearWeights linear(const LinearSpec& spec) const;
  // [q | k | v], with the biases that some models keep apart.
  std::vector<float> qkv_bias(const AttentionSpec& spec) const;
  // [heads, tokens, tokens]: the sum of the layer's position biases. Empty without any.
  std::vector<float> score_bias(const AttentionSpec& spec) const;

 private:
  Quantized quantized(const LinearSpec& spec) const;

  const std::vector<std::string>& names_;
  std::map<WeightIndex, fv_tensor> tensors_;
  std::vector<std::vector<char>> downloaded_;
  std::vector<std::unique_ptr<float[]>> replaced_;
};

}  // namespace fused_vit
