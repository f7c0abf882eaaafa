#include "core/weights.h"

#include <algorithm>
#include <cstring>

#include "core/error.h"

namespace fused_vit {
namespace {

constexpr int64_t kMaxSide = 1 << 20;  // of a weight; keeps sums and small multiples inside an int

}  // namespace

void Linear::read(int input, int first, int count, float* out) const {
  if (weight.rank == 2) {
    read_floats(weight, int64_t{input} * outputs + first, count, out);
    return;
  }
  for (int i = 0; i < count; ++i) {
    read_floats(weight, int64_t{first + i} * inputs + input, 1, out + i);
  }
}

std::vector<float> EmbedWeights::prefix_without_bias() const {
  std::vector<float> values = prefix;
  for (size_t i = 0; i < values.size(); ++i) values[i] -= projection.bias[i % projection.outputs];
  return values;
}

NamedWeights::NamedWeights(const std::string& comma_separated_names, const fv_tensor* tensors,
                           int count, int bits)
    : bits_(bits) {
  std::istringstream names(comma_separated_names);
  int named = 0;
  for (std::string name; std::getline(names, name, ','); ++named) {
    if (named < count && !tensors_.emplace(name, tensors[named]).second) {
      refuse("The weight ", name, " is given twice.");
    }
  }
  if (named != count) refuse("The model names ", named, " weights, but got ", count, ".");
}

const fv_tensor& NamedWeights::peek(const std::string& name) const {
  if (!has(name)) refuse("The weight ", name, " is missing.");
  return tensors_.at(name);
}

int NamedWeights::size(const std::string& name, int rank, int axis) const {
  const fv_tensor& tensor = peek(name);
  if (tensor.rank != rank || tensor.shape[axis] < 1 || tensor.shape[axis] > kMaxSide) {
    refuse(name, " must have ", rank, " dimensions of 1 to ", kMaxSide, " each, but has shape ",
           to_string(shape_of(tensor)), ".");
  }
  return static_cast<int>(tensor.shape[axis]);
}

void NamedWeights::check_all_taken() const {
  if (!tensors_.empty()) refuse("The weight ", tensors_.begin()->first, " has no place in a ViT.");
}

const fv_tensor& NamedWeights::peek(const std::string& name, const Shape& shape,
                                    std::optional<fv_dtype> dtype) const {
  const fv_tensor& tensor = peek(name);
  if (shape_of(tensor) != shape) {
    refuse(name, " must have shape ", to_string(shape), ", but has ", to_string(shape_of(tensor)),
           ".");
  }
  if (dtype ? tensor.dtype != *dtype : !is_floating(tensor.dtype)) {
    refuse(name, " must be ", dtype ? name_of(*dtype) : "float32, float16 or bfloat16", ", but is ",
           name_of(tensor.dtype), ".");
  }
  return tensor;
}

fv_tensor NamedWeights::take(const std::string& name, const Shape& shape,
                             std::optional<fv_dtype> dtype) {
  const fv_tensor tensor = peek(name, shape, dtype);
  tensors_.erase(name);
  return tensor;
}

void NamedWeights::apply(const Balance& balance) {
  balanced_.clear();
  for (const auto& [name, factors] : balance) {
    fv_tensor& tensor = tensors_.at(name);
    float* values = balanced_.emplace_back(new float[element_count(tensor)]).get();
    factors.apply(tensor, values);
    tensor = make_tensor(values, FV_FLOAT32, shape_of(tensor));
  }
}

std::vector<float> NamedWeights::take_vector(const std::string& name, int size, float if_absent) {
  return has(name) ? read_floats(take(name, {size})) : std::vector<float>(size, if_absent);
}

std::optional<Norm> NamedWeights::take_norm(const std::string& layer, int dim, float epsilon) {
  if (!has(layer + ".weight")) return std::nullopt;
  return Norm{take_vector(layer + ".weight", dim, 1), take_vector(layer + ".bias", dim, 0),
              epsilon};
}

Quantized NamedWeights::take_quantized(const std::string& layer, int inputs, int outputs) {
  Quantized quantized(bits_, inputs, outputs);
  if (!has(layer + ".weight_scale")) {
    quantized.fill_from(take(layer + ".weight", {inputs, outputs}));
    return quantized;
  }
  const fv_tensor codes = take(layer + ".weight", quantized.codes_shape(), FV_INT8);
  const fv_tensor scales =
      take(layer + ".weight_scale", quantized.scales_shape(), quantized.scales_dtype());
  quantized.codes.resize(element_count(codes));
  quantized.scales.resize(element_count(scales) * element_bytes(scales.dtype) / sizeof(uint32_t));
  std::memcpy(quantized.codes.data(), codes.data, quantized.codes.size());
  std::memcpy(quantized.scales.data(), scales.data, quantized.scales.size() * sizeof(uint32_t));
  return quantized;
}

Linear NamedWeights::take_linear(const std::string& layer, const Shape& shape,
                                 const std::string& layer_scale) {
  const bool convolution = shape.size() == 4;  // the patch embedding, which is never quantised
  const int64_t inputs = convolution ? shape[1] * shape[2] * shape[3] : shape[0];
  if (inputs > kMaxSide) refuse(layer, " has ", inputs, " inputs; the limit is ", kMaxSide, ".");
  Linear linear{};
  linear.inputs = static_cast<int>(inputs);
  linear.outputs = static_cast<int>(shape[convolution ? 0 : 1]);
  if (bits_ != 0 && !convolution) {
    linear.quantized = take_quantized(layer, linear.inputs, linear.outputs);
  } else {
    linear.weight = take(layer + ".weight", shape);
  }
  linear.scale = take_vector(layer_scale, linear.outputs, 1);
  linear.bias = take_vector(layer + ".bias", linear.outputs, 0);
  for (int i = 0; i < linear.outputs; ++i) linear.bias[i] *= linear.scale[i];
  return linear;
}

EmbedWeights NamedWeights::take_embed() {
  const std::string kernel = "patch_embed.proj.weight";
  const int dim = size(kernel, 4, 0);
  EmbedWeights embed{size(kernel, 4, 1), size(kernel, 4, 2), size(kernel, 4, 3), {}, {}};
  embed.projection = take_linear("patch_embed.proj", shape_of(peek(kernel)));
  for (const char* name : {"cls_token", "dist_token"}) {
    if (!has(name)) continue;
    const std::vector<float> token = read_floats(take(name, {1, 1, dim}));
    embed.prefix.insert(embed.prefix.end(), token.begin(), token.end());
  }
  return embed;
}

// BEiT's bias: a table of [distances, heads], and the distance between each pair of tokens.
std::vector<float> NamedWeights::take_score_bias(const std::string& layer, int heads) {
  const std::string table_name = layer + ".relative_position_bias_table";
  const std::string index_name = layer + ".relative_position_index";
  if (!has(table_name)) return {};
  const int distances = size(table_name, 2, 0);
  if (bias_tokens_ == 0) bias_tokens_ = size(index_name, 2, 0);
  const std::vector<float> table = read_floats(take(table_name, {distances, heads}));
  const fv_tensor index = take(index_name, {bias_tokens_, bias_tokens_}, FV_INT64);

  const int64_t pairs = element_count(index);
  std::vector<float> bias(heads * pairs);
  for (int64_t pair = 0; pair < pairs; ++pair) {
    const int64_t distance = static_cast<const int64_t*>(index.data)[pair];
    if (distance < 0 || distance >= distances) {
      refuse(index_name, " holds ", distance, ", but its table has ", distances, " rows.");
    }
    for (int head = 0; head < heads; ++head) {
      bias[head * pairs + pair] = table[distance * heads + head];
    }
  }
  return bias;
}

void check_heads(int dim, int heads) {
  if (heads < 1 || dim % heads != 0) {
    refuse("num_heads must divide the width ", dim, ", but is ", heads, ".");
  }
  if (dim / heads > kMaxHeadSize) {
    refuse("Heads can have up to ", kMaxHeadSize, " channels, but ", heads, " in a width of ", dim,
           " have ", dim / heads, " each.");
  }
}

AttentionWeights NamedWeights::take_attention(const std::string& block, int dim, int heads,
                                              float scale, float epsilon, bool residual) {
  apply(balance_attention(*this, block, dim, heads));
  AttentionWeights attention{take_norm(block + "norm1", dim, epsilon),
                             take_linear(block + "attn.qkv", {dim, 3 * dim}),
                             take_linear(block + "attn.proj", {dim, dim}, block + "gamma_1"),
                             heads,
                             scale,
                             take_score_bias(block + "attn", heads),
                             residual};
  if (has("rel_pos_bias.relative_position_bias_table")) {
    shared_score_bias_ = take_score_bias("rel_pos_bias", heads);
  }
  if (attention.score_bias.empty()) attention.score_bias.resize(shared_score_bias_.size());
  for (size_t i = 0; i < shared_score_bias_.size(); ++i) {
    attention.score_bias[i] += shared_score_bias_[i];
  }
  const std::vector<float> q_bias = take_vector(block + "attn.q_bias", dim, 0);
  const std::vector<float> v_bias = take_vector(block + "attn.v_bias", dim, 0);
  for (int i = 0; i < dim; ++i) {
    attention.qkv.bias[i] += q_bias[i];
    attention.qkv.bias[2 * dim + i] += v_bias[i];
  }
  return attention;
}

FfnWeights NamedWeights::take_ffn(const std::string& block, int dim, Activation activation,
                                  float epsilon, bool residual) {
  apply(balance_ffn(*this, block, dim));
  const int hidden = size(block + "mlp.fc1.weight", 2, 1);
  return {take_norm(block + "norm2", dim, epsilon), take_linear(block + "mlp.fc1", {dim, hidden}),
          take_linear(block + "mlp.fc2", {hidden, dim}, block + "gamma_2"), activation, residual};
}

}  // namespace fused_vit
