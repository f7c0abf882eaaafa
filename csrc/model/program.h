// What a model computes: a flat list of layers, each with its sizes, its options and the indices of
// its weights. Python writes it as text, which saved static models hold; docs/formats.md describes
// that. paddle_fused_vit/model/layers.py has the same layers, with the same fields.
#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "base/activation.h"
#include "base/types.h"
#include "model/limits.h"
#include "quant/precision.h"

namespace fused_vit {

constexpr int kFormat = 2;

// A place in the model's list of weights.
using WeightIndex = int;
constexpr WeightIndex kNoWeight = -1;

// Some of each image's tokens.
struct TokenRange {
  int first = 0;
  int count = 0;  // in a program, 0 means up to the last token
};

// (x weight + bias) * layer_scale. It is a part of other layers, and in a head a layer itself.
struct LinearSpec {
  int inputs, outputs;
  WeightIndex weight;  // [inputs, outputs]
  WeightIndex bias = kNoWeight;
  WeightIndex layer_scale = kNoWeight;
  int bits = 0;                         // that the weight is quantised to, or 0
  WeightIndex code_scales = kNoWeight;  // if they are there, `weight` holds the codes already
};

// Layer norm over the last axis. It is a part of other layers, and a layer itself.
struct NormSpec {
  int dim;
  WeightIndex weight, bias;
  float epsilon;
};

// [prefix tokens | projection(patches)] + the call's positions
struct EmbedSpec {
  int channels, patch_size;
  int height, width;                // 0 where any size will do
  LinearSpec projection;            // its weight is a convolution's: [outputs, channels, y, x]
  std::vector<WeightIndex> prefix;  // each [1, 1, dim]
};

// BEiT's bias on the scores.
struct PositionBiasSpec {
  int tokens;
  WeightIndex table;  // [distances, heads]
  WeightIndex index;  // [tokens, tokens]: the table's row for each pair of tokens
};

// (x +) projection(attention(qkv(norm(x))))
struct AttentionSpec {
  std::optional<NormSpec> norm;
  LinearSpec qkv;  // its outputs are [q | k | v][head][channel]
  LinearSpec projection;
  WeightIndex q_bias, v_bias;  // for models that keep these apart from qkv's
  std::vector<PositionBiasSpec> position_biases;
  int heads;
  float scale;
  bool residual;
};

// (x +) fc2(activation(fc1(norm(x))))
struct FfnSpec {
  std::optional<NormSpec> norm;
  LinearSpec fc1, fc2;
  Activation activation;
  bool residual;
};

// Only keeps some tokens, or with `mean` averages them, which drops their axis.
struct PoolSpec {
  bool mean;
};

struct BatchNormSpec {
  int dim;
  WeightIndex weight, bias, mean, variance;
  float epsilon;
};

struct TanhSpec {};
struct NormalizeSpec {};  // to unit length
struct FlattenSpec {};

// Goes on from the result of an earlier layer, which is how a flat list has branches.
struct ResumeSpec {
  int source;
};

// The mean of its input and the result of an earlier layer.
struct AverageSpec {
  int source;
};

// Hands its input to the caller, and passes it on.
struct OutputSpec {};

struct LayerSpec {
  std::string kind;
  std::variant<EmbedSpec, AttentionSpec, FfnSpec, NormSpec, PoolSpec, LinearSpec, BatchNormSpec,
               TanhSpec, NormalizeSpec, FlattenSpec, ResumeSpec, AverageSpec, OutputSpec>
      details;
  TokenRange keep;  // attention, norm and pool give results only for these tokens

  // Two layers pack to the same thing if these are equal and so are their weights' values.
  std::string signature;
  std::vector<WeightIndex> weights;
};

struct Program {
  // Checks the shape and dtype of each weight, and reads none of their values.
  Program(const std::string& text, const std::vector<fv_tensor>& weights);

  int output_count() const;

  Precision precision;
  std::string kernel;              // empty: the best. Only tests force one.
  std::vector<std::string> names;  // of the weights, for messages alone
  std::vector<LayerSpec> layers;
};

}  // namespace fused_vit
