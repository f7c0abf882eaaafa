// From tensors named as in PaddleClas's state dicts to the checked weights of each stage.
#pragma once

#include <map>
#include <string>

#include "core/backend.h"
#include "core/balance.h"
#include "core/tensor.h"

namespace fused_vit {

void check_heads(int dim, int heads);

// Each tensor is taken once, so that none is left unused without an error.
class NamedWeights {
 public:
  // `bits` is what the blocks' weights are quantised to, if they aren't yet, or 0.
  NamedWeights(const std::string& comma_separated_names, const fv_tensor* tensors, int count,
               int bits);

  bool has(const std::string& name) const { return tensors_.count(name) != 0; }
  const fv_tensor& peek(const std::string& name) const;
  // Refuses another shape, or another dtype than this one or, without one, a floating one.
  const fv_tensor& peek(const std::string& name, const Shape& shape,
                        std::optional<fv_dtype> dtype = {}) const;
  int size(const std::string& name, int rank, int axis) const;
  void check_all_taken() const;

  std::optional<Norm> take_norm(const std::string& layer, int dim, float epsilon);
  EmbedWeights take_embed();
  // `block` is "blocks.3." or, for a stage on its own, empty. Both balance the weights first, and
  // what they return is valid until either is called again.
  AttentionWeights take_attention(const std::string& block, int dim, int heads, float scale,
                                  float epsilon, bool residual);
  FfnWeights take_ffn(const std::string& block, int dim, Activation activation, float epsilon,
                      bool residual);

  // The token count that relative position biases were made for, or 0 without any.
  int bias_tokens() const { return bias_tokens_; }

 private:
  fv_tensor take(const std::string& name, const Shape& shape, std::optional<fv_dtype> dtype = {});
  void apply(const Balance& balance);
  Quantized take_quantized(const std::string& layer, int inputs, int outputs);
  std::vector<float> take_vector(const std::string& name, int size, float if_absent);
  Linear take_linear(const std::string& layer, const Shape& shape,
                     const std::string& layer_scale = "");
  std::vector<float> take_score_bias(const std::string& layer, int heads);

  std::map<std::string, fv_tensor> tensors_;
  std::vector<std::unique_ptr<float[]>> balanced_;  // the weights that the last apply changed
  std::vector<float> shared_score_bias_;            // added in every block
  int bias_tokens_ = 0;
  int bits_;
};

}  // namespace fused_vit
