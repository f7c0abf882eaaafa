#include "model/shapes.h"

#include <algorithm>
#include <functional>
#include <numeric>

namespace fused_vit {
namespace {

bool works_on_single_rows(const LayerSpec& layer) {
  const auto& details = layer.details;
  return layer.keep.first == 0 && layer.keep.count == 0 &&
         !std::holds_alternative<EmbedSpec>(details) &&
         !std::holds_alternative<AttentionSpec>(details) &&
         !std::holds_alternative<PoolSpec>(details) &&
         !std::holds_alternative<FlattenSpec>(details);
}

int count_patches(const EmbedSpec& spec, const fv_tensor& images) {
  if (images.rank != 4) {
    refuse("Images must have 4 dimensions, [batch, ", spec.channels, ", height, width], but got ",
           images.rank, ": ", to_string(shape_of(images)), ".",
           images.rank == 3 ? " For one image, add a batch with unsqueeze(0)." : "");
  }
  if (!is_floating(images.dtype)) {
    refuse("Images must be float32, float16 or bfloat16, but got ", name_of(images.dtype), ".");
  }
  const int64_t channels = images.shape[1], height = images.shape[2], width = images.shape[3];
  if (channels != spec.channels) {
    refuse("This model takes images with ", spec.channels, " channels, but got ", channels,
           " in shape ", to_string(shape_of(images)), ".",
           width == spec.channels ? " Put the channels first with transpose([0, 3, 1, 2])." : "");
  }
  if (spec.height != 0 && (height != spec.height || width != spec.width)) {
    refuse("This model takes ", spec.height, "x", spec.width, " images, but got ", height, "x",
           width,
           ". Resize them, or load the model with another img_size or with "
           "dynamic_img_size=True.");
  }
  const int64_t patches = (height / spec.patch_size) * (width / spec.patch_size);
  if (patches < 1 || patches > kMaxTokens) {
    refuse("Images must have 1 to ", kMaxTokens, " patches of ", spec.patch_size, "x",
           spec.patch_size, ", but ", height, "x", width, " has ", patches, ".");
  }
  return static_cast<int>(patches);
}

// The shape of each kind of layer's result, for std::visit.
struct ResultShape {
  ItemShape operator()(const EmbedSpec& spec) const {
    const int tokens = static_cast<int>(spec.prefix.size()) + count_patches(spec, call.input);
    const Shape expected{1, tokens, spec.projection.outputs}, given = shape_of(call.positions);
    if (!given.empty() && (given != expected || !is_floating(call.positions.dtype))) {
      refuse("pos_embed must be floats of shape ", to_string(expected), ", but is ",
             name_of(call.positions.dtype), " ", to_string(given), ".");
    }
    return {tokens, spec.projection.outputs, 2};
  }

  ItemShape operator()(const AttentionSpec& spec) const {
    expect_dim(spec.qkv.inputs);
    for (const PositionBiasSpec& bias : spec.position_biases) {
      if (in.tokens != bias.tokens)
        refuse("This model's position bias is for ", bias.tokens, " tokens, but got ", in.tokens,
               ".");
    }
    return {keep.count, in.dim, in.rank};
  }

  ItemShape operator()(const FfnSpec& spec) const { return expect_dim(spec.fc1.inputs); }
  ItemShape operator()(const NormSpec& spec) const {
    return {keep.count, expect_dim(spec.dim).dim, in.rank};
  }
  ItemShape operator()(const LinearSpec& spec) const {
    return {expect_dim(spec.inputs).tokens, spec.outputs, in.rank};
  }
  ItemShape operator()(const BatchNormSpec& spec) const { return expect_dim(spec.dim); }
  ItemShape operator()(TanhSpec) const { return in; }
  ItemShape operator()(NormalizeSpec) const { return in; }
  ItemShape operator()(OutputSpec) const { return in; }
  ItemShape operator()(ResumeSpec spec) const { return earlier[spec.source].out; }

  ItemShape operator()(PoolSpec spec) const {
    if (in.rank == 0 || (in.rank == 1 && !spec.mean)) refuse("There are no tokens to pool.");
    return spec.mean ? ItemShape{1, in.dim, in.rank - 1} : ItemShape{keep.count, in.dim, 2};
  }

  ItemShape operator()(FlattenSpec) const {
    if (in.floats() > kMaxSide) refuse("Up to ", kMaxSide, " values can be flattened.");
    return {1, static_cast<int>(in.floats()), 1};
  }

  ItemShape operator()(AverageSpec spec) const {
    if (!(earlier[spec.source].out == in)) refuse("Only results of one shape can be averaged.");
    return in;
  }

  ItemShape expect_dim(int dim) const {
    if (in.rank != 0 && in.dim == dim) return in;
    if (!earlier.empty()) refuse(layer.kind, " takes a width of ", dim, ", but gets ", in.dim, ".");
    refuse(layer.kind, " takes [", single_rows ? "..." : "batch, tokens", ", ", dim,
           "] with these weights, but got ", to_string(shape_of(call.input)), ".");
  }

  const fv_call& call;
  bool single_rows;
  const std::vector<LayerShapes>& earlier;
  const LayerSpec& layer;
  ItemShape in;
  TokenRange keep;
};

// An input with the wrong axes gives a rank of 0, so that the first layer says what it takes.
ItemShape input_shape(const fv_tensor& input, bool single_rows) {
  if (input.dtype != FV_FLOAT32)
    refuse("Tokens must be float32, but got ", name_of(input.dtype), ".");
  if (input.rank == 0 || (!single_rows && input.rank != 3)) return {1, 0, 0};
  const int64_t tokens = single_rows ? 1 : input.shape[1], dim = input.shape[input.rank - 1];
  if (dim < 1 || dim > kMaxSide) return {1, 0, 0};
  if (tokens > kMaxTokens)
    refuse("There can be up to ", kMaxTokens, " tokens, but got ", tokens, ".");
  return {static_cast<int>(tokens), static_cast<int>(dim), single_rows ? 1 : 2};
}

TokenRange resolve(TokenRange keep, int tokens) {
  if (keep.first >= tokens || keep.count > tokens - keep.first)
    refuse("Can't read ", keep.count, " tokens from token ", keep.first, " of ", tokens, ".");
  return {keep.first, keep.count != 0 ? keep.count : tokens - keep.first};
}

}  // namespace

CallShapes::CallShapes(const Program& program, const fv_call& call) {
  const bool embeds = std::holds_alternative<EmbedSpec>(program.layers[0].details);
  const bool single_rows =
      std::all_of(program.layers.begin(), program.layers.end(), works_on_single_rows);
  const bool has_no_tokens = !embeds && call.input.rank == 3 && call.input.shape[1] == 0;
  const bool items_are_rows = single_rows || has_no_tokens;  // of which there then are none
  ItemShape in = embeds ? ItemShape{1, 0, 0} : input_shape(call.input, items_are_rows);
  for (const LayerSpec& layer : program.layers) {
    // Some of PaddleClas's heads pool a vector again, which takes its channels as the tokens.
    if (std::holds_alternative<PoolSpec>(layer.details) && in.rank == 1) in = {in.dim, 1, 1};
    const TokenRange keep = resolve(layer.keep, in.tokens);
    const ItemShape out =
        std::visit(ResultShape{call, single_rows, layers, layer, in, keep}, layer.details);
    layers.push_back({in, out, keep});
    in = out;
  }
  if (!embeds && layers[0].in.rank == 0)
    refuse("This program can't take an input of ", to_string(shape_of(call.input)), ".");
  batch.assign(call.input.shape, call.input.shape + (items_are_rows ? call.input.rank - 1 : 1));
}

int64_t CallShapes::items() const {
  return std::accumulate(batch.begin(), batch.end(), int64_t{1}, std::multiplies<>());
}

Shape CallShapes::with_batch(const ItemShape& item) const {
  Shape shape = batch;
  if (item.rank == 2) shape.push_back(item.tokens);
  if (item.rank >= 1) shape.push_back(item.dim);
  return shape;
}

}  // namespace fused_vit
