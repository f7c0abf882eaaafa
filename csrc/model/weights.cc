#include "model/weights.h"

#include <cstring>

#include "base/tensor.h"

namespace fused_vit {

void LinearWeights::read(int input, int first, int count, float* out) const {
  if (weight.rank == 2) {
    read_floats(weight, int64_t{input} * outputs + first, count, out);
    return;
  }
  for (int i = 0; i < count; ++i) {
    read_floats(weight, int64_t{first + i} * inputs + input, 1, out + i);
  }
}

LayerWeights::LayerWeights(const Program& program, const LayerSpec& layer,
                           const WeightSource& source)
    : names_(program.names) {
  for (const WeightIndex index : layer.weights) {
    fv_tensor& tensor = tensors_[index] = source.tensors[index];
    if (!tensor.data) refuse(names_[index], " has no values.");
    if (source.download) tensor.data = downloaded_.emplace_back(source.download(tensor)).data();
  }
}

void LayerWeights::replace(WeightIndex index, std::unique_ptr<float[]> values) {
  fv_tensor& tensor = tensors_.at(index);
  tensor = make_tensor(values.get(), FV_FLOAT32, shape_of(tensor));
  replaced_.push_back(std::move(values));
}

std::vector<float> LayerWeights::floats(WeightIndex index, int size, float if_absent) const {
  return index == kNoWeight ? std::vector<float>(size, if_absent) : read_floats((*this)[index]);
}

LinearWeights LayerWeights::linear(const LinearSpec& spec) const {
  LinearWeights linear{};
  linear.inputs = spec.inputs;
  linear.outputs = spec.outputs;
  linear.weight = (*this)[spec.weight];
  linear.scale = floats(spec.layer_scale, spec.outputs, 1);
  linear.bias = floats(spec.bias, spec.outputs);
  for (int i = 0; i < spec.outputs; ++i) linear.bias[i] *= linear.scale[i];
  if (spec.bits != 0) linear.quantized = quantized(spec);
  return linear;
}

Quantized LayerWeights::quantized(const LinearSpec& spec) const {
  Quantized result(spec.bits, spec.inputs, spec.outputs);
  if (spec.code_scales == kNoWeight) {
    result.fill_from((*this)[spec.weight]);
    return result;
  }
  const fv_tensor &codes = (*this)[spec.weight], &scales = (*this)[spec.code_scales];
  result.codes.resize(byte_count(codes));
  result.scales.resize(byte_count(scales) / sizeof(uint32_t));
  std::memcpy(result.codes.data(), codes.data, byte_count(codes));
  std::memcpy(result.scales.data(), scales.data, byte_count(scales));
  return result;
}

std::vector<float> LayerWeights::qkv_bias(const AttentionSpec& spec) const {
  const int dim = spec.qkv.inputs;
  std::vector<float> bias = floats(spec.qkv.bias, 3 * dim);
  const std::vector<float> q_bias = floats(spec.q_bias, dim), v_bias = floats(spec.v_bias, dim);
  for (int i = 0; i < dim; ++i) {
    bias[i] += q_bias[i];
    bias[2 * dim + i] += v_bias[i];
  }
  return bias;
}

std::vector<float> LayerWeights::score_bias(const AttentionSpec& spec) const {
  std::vector<float> bias;
  for (const PositionBiasSpec& part : spec.position_biases) {
    if (part.tokens != spec.position_biases[0].tokens)
      refuse("The two position biases of a layer are for different numbers of tokens.");
    const std::vector<float> table = read_floats((*this)[part.table]);
    const int64_t distances = (*this)[part.table].shape[0];
    const int64_t pairs = int64_t{part.tokens} * part.tokens;
    const int64_t* rows = static_cast<const int64_t*>((*this)[part.index].data);
    bias.resize(spec.heads * pairs);
    for (int64_t pair = 0; pair < pairs; ++pair) {
      const int64_t row = rows[pair];
      if (row < 0 || row >= distances)
        refuse(names_[part.index], " holds ", row, ", but its table has ", distances, " rows.");
      for (int head = 0; head < spec.heads; ++head)
        bias[head * pairs + pair] += table[row * spec.heads + head];
    }
  }
  return bias;
}

}  // namespace fused_vit
