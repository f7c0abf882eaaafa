#include "model/program.h"

#include <algorithm>

#include "base/tensor.h"
#include "model/fields.h"
#include "quant/codes.h"

namespace fused_vit {
namespace {

// Reads one layer's line, and notes its signature and weights as it goes.
class LayerReader {
 public:
  LayerReader(const std::string& line, const Program& program,
              const std::vector<fv_tensor>& tensors)
      : fields_(line), program_(program), tensors_(tensors) {}

  LayerSpec read() {
    const std::string kind = layer_.kind = option<std::string>("layer");
    if (kind == "attention" || kind == "norm" || kind == "pool") layer_.keep = keep();
    const int block_bits = weight_bits(program_.precision);

    // clang-format off
    auto& details = layer_.details;
    if (kind == "embed") details = embed();
    else if (kind == "attention") details = attention(block_bits);
    else if (kind == "ffn") details = ffn(block_bits);
    else if (kind == "norm") details = norm("", size("dim"));
    else if (kind == "pool") details = PoolSpec{option<bool>("mean")};
    else if (kind == "linear") details = linear("", /*bits=*/0);
    else if (kind == "batch_norm") details = batch_norm();
    else if (kind == "tanh") details = TanhSpec{};
    else if (kind == "normalize") details = NormalizeSpec{};
    else if (kind == "flatten") details = FlattenSpec{};
    else if (kind == "resume") details = ResumeSpec{source()};
    else if (kind == "average") details = AverageSpec{source()};
    else if (kind == "output") details = output();
    else refuse("The model's program has the unknown layer '", kind, "'. Upgrade paddle_fused_vit.");
    // clang-format on

    fields_.check_all_taken();
    return layer_;
  }

 private:
  EmbedSpec embed() {
    if (!program_.layers.empty()) refuse("Only the first layer can be embed.");
    EmbedSpec spec{};
    spec.channels = size("channels");
    spec.patch_size = size("patch_size");
    spec.height = fields_.has("height") ? size("height") : 0;
    spec.width = spec.height != 0 ? size("width") : 0;
    const int dim = size("dim");
    const int64_t inputs = int64_t{spec.channels} * spec.patch_size * spec.patch_size;
    if (inputs > kMaxSide) refuse("A patch has ", inputs, " values; the limit is ", kMaxSide, ".");
    spec.projection = {static_cast<int>(inputs), dim,
                       weight("weight", {dim, spec.channels, spec.patch_size, spec.patch_size}),
                       optional_weight("bias", {dim})};
    for (const WeightIndex token : fields_.take_list<WeightIndex>("prefix"))
      spec.prefix.push_back(use("prefix", token, {1, 1, dim}));
    return spec;
  }

  AttentionSpec attention(int bits) {
    if (layer_.keep.first != 0) refuse("Attention can keep only the leading tokens.");
    const int dim = size("dim");
    AttentionSpec spec{};
    spec.heads = option<int>("heads");
    if (spec.heads < 1 || dim % spec.heads != 0)
      refuse("num_heads must divide the width ", dim, ", but is ", spec.heads, ".");
    if (dim / spec.heads > kMaxHeadSize) {
      refuse("Heads can have up to ", kMaxHeadSize, " channels, but ", spec.heads,
             " in a width of ", dim, " have ", dim / spec.heads, " each.");
    }
    spec.scale = option<float>("scale");
    spec.residual = option<bool>("residual");
    spec.norm = optional_norm(dim);
    spec.qkv = linear("qkv.", bits, dim, 3 * dim);
    if (spec.qkv.layer_scale != kNoWeight) refuse("qkv takes no layer scale.");
    spec.projection = linear("projection.", bits, dim, dim);
    spec.q_bias = optional_weight("q_bias", {dim});
    spec.v_bias = optional_weight("v_bias", {dim});
    for (const std::string part : {"position_bias.", "shared_position_bias."}) {
      if (!fields_.has(part + "tokens")) continue;
      const int tokens = size(part + "tokens"), distances = size(part + "distances");
      spec.position_biases.push_back({tokens, weight(part + "table", {distances, spec.heads}),
                                      weight(part + "index", {tokens, tokens}, FV_INT64)});
    }
    return spec;
  }

  FfnSpec ffn(int bits) {
    const int dim = size("dim"), hidden = size("hidden");
    FfnSpec spec{};
    spec.activation =
        parse_enum<Activation>("activation", option<std::string>("activation"), kActivationNames);
    spec.residual = option<bool>("residual");
    spec.norm = optional_norm(dim);
    spec.fc1 = linear("fc1.", bits, dim, hidden);
    spec.fc2 = linear("fc2.", bits, hidden, dim);
    return spec;
  }

  NormSpec norm(const std::string& part, int dim) {
    return {dim, weight(part + "weight", {dim}), optional_weight(part + "bias", {dim}),
            option<float>(part + "epsilon")};
  }

  std::optional<NormSpec> optional_norm(int dim) {
    if (!fields_.has("norm.dim")) return std::nullopt;
    expect("norm.dim", dim);
    return norm("norm.", dim);
  }

  LinearSpec linear(const std::string& part, int bits) {
    const int inputs = size(part + "inputs");
    return linear_weights(part, bits, inputs, size(part + "outputs"));
  }

  // A part of a layer, whose sizes follow from the layer's.
  LinearSpec linear(const std::string& part, int bits, int inputs, int outputs) {
    expect(part + "inputs", inputs);
    expect(part + "outputs", outputs);
    return linear_weights(part, bits, inputs, outputs);
  }

  LinearSpec linear_weights(const std::string& part, int bits, int inputs, int outputs) {
    LinearSpec spec{inputs, outputs, kNoWeight};
    spec.bits = bits;
    if (bits != 0 && fields_.has(part + "code_scales")) {
      const Quantized layout(bits, inputs, outputs);
      spec.weight = weight(part + "weight", layout.codes_shape(), FV_INT8);
      spec.code_scales = weight(part + "code_scales", layout.scales_shape(), layout.scales_dtype());
    } else {
      spec.weight = weight(part + "weight", {inputs, outputs});
    }
    spec.bias = optional_weight(part + "bias", {outputs});
    spec.layer_scale = optional_weight(part + "layer_scale", {outputs});
    return spec;
  }

  BatchNormSpec batch_norm() {
    const int dim = size("dim");
    return {dim,
            weight("weight", {dim}),
            weight("bias", {dim}),
            weight("mean", {dim}),
            weight("variance", {dim}),
            option<float>("epsilon")};
  }

  OutputSpec output() {
    fields_.take<std::string>("name");  // which only the caller goes by
    return {};
  }

  int source() {
    const int source = option<int>("source");
    if (source < 0 || static_cast<size_t>(source) >= program_.layers.size())
      refuse("A layer's source must be an earlier layer, but is ", source, ".");
    return source;
  }

  // It changes nothing that is packed, so it stays out of the signature.
  TokenRange keep() {
    const std::vector<int> range = fields_.take_list<int>("keep");
    if (range.empty()) return {};
    if (range.size() != 2 || range[0] < 0 || range[1] < 0)
      refuse("keep must be a first token and a count.");
    return {range[0], range[1]};
  }

  template <class T>
  T option(const std::string& key) {
    const auto text = fields_.take<std::string>(key);
    layer_.signature += key + "=" + text + " ";
    return parse_value<T>(key, text);
  }

  int size(const std::string& key) {
    const int value = option<int>(key);
    if (value < 1 || value > kMaxSide)
      refuse(key, " must be 1 to ", kMaxSide, ", but is ", value, ".");
    return value;
  }

  void expect(const std::string& key, int expected) {
    if (const int value = option<int>(key); value != expected)
      refuse(key, " must be ", expected, " in this ", layer_.kind, ", but is ", value, ".");
  }

  // Without a dtype, any floating one will do.
  WeightIndex weight(const std::string& key, const Shape& shape,
                     std::optional<fv_dtype> dtype = std::nullopt) {
    return use(key, fields_.take<WeightIndex>(key), shape, dtype);
  }

  WeightIndex optional_weight(const std::string& key, const Shape& shape) {
    return fields_.has(key) ? weight(key, shape) : kNoWeight;
  }

  WeightIndex use(const std::string& key, WeightIndex index, const Shape& shape,
                  std::optional<fv_dtype> dtype = std::nullopt) {
    if (index < 0 || static_cast<size_t>(index) >= tensors_.size())
      refuse(key, " is weight ", index, ", but the model has ", tensors_.size(), ".");
    const fv_tensor& tensor = tensors_[index];
    const std::string& name = program_.names[index];
    // Balancing rescales a weight for the one part that it has.
    if (std::count(layer_.weights.begin(), layer_.weights.end(), index) != 0)
      refuse(name, " is used twice in one layer.");
    if (shape_of(tensor) != shape) {
      refuse(name, " must have shape ", to_string(shape), ", but has ", to_string(shape_of(tensor)),
             ".");
    }
    if (dtype ? tensor.dtype != *dtype : !is_floating(tensor.dtype)) {
      refuse(name, " must be ", dtype ? name_of(*dtype) : "float32, float16 or bfloat16",
             ", but is ", name_of(tensor.dtype), ".");
    }
    layer_.signature += key + ":" + name_of(tensor.dtype) + " ";
    layer_.weights.push_back(index);
    return index;
  }

  Fields fields_;
  const Program& program_;
  const std::vector<fv_tensor>& tensors_;
  LayerSpec layer_;
};

}  // namespace

Program::Program(const std::string& text, const std::vector<fv_tensor>& weights) {
  const std::vector<std::string> lines = split(text, '\n');
  Fields header(lines.empty() ? "" : lines[0]);
  header.take_format(kFormat);
  precision = parse_precision(header.take<std::string>("precision"));
  kernel = header.take<std::string>("kernel", "");
  names = header.take_list<std::string>("weights");
  header.check_all_taken();
  if (names.size() != weights.size())
    refuse("The model names ", names.size(), " weights, but got ", weights.size(), ".");

  std::vector<bool> used(weights.size());
  for (size_t line = 1; line < lines.size(); ++line) {
    layers.push_back(LayerReader(lines[line], *this, weights).read());
    for (const WeightIndex index : layers.back().weights) used[index] = true;
  }
  if (output_count() == 0) refuse("The model's program has no output.");
  for (size_t i = 0; i < weights.size(); ++i) {
    if (!used[i] && weights[i].data) refuse("The weight ", names[i], " has no place in the model.");
  }
}

int Program::output_count() const {
  return static_cast<int>(std::count_if(layers.begin(), layers.end(), [](const LayerSpec& layer) {
    return std::holds_alternative<OutputSpec>(layer.details);
  }));
}

}  // namespace fused_vit
