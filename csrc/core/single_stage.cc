// layer_norm, qkv_attention or ffn on its own, from the caller's input to the caller's output.
#include "core/model.h"

namespace fused_vit {
namespace {

class SingleStage : public Model {
 public:
  SingleStage(const std::string& op, Description& description, NamedWeights& weights,
              std::unique_ptr<Backend> device)
      : Model(std::move(device)), op_(op), mixes_tokens_(op == "qkv_attention") {
    const float epsilon = description.take<float>("epsilon");
    if (op == "layer_norm") {
      dim_ = weights.size("norm.weight", 1, 0);
      stage_ = backend().layer_norm(dim_, weights.take_norm("norm", dim_, epsilon));
    } else if (op == "qkv_attention") {
      dim_ = weights.size("attn.qkv.weight", 2, 0);
      const int heads = description.take<int>("heads");
      const float scale = description.take<float>("scale");
      const bool residual = description.take<bool>("residual");
      stage_ = backend().qkv_attention(
          weights.take_attention("", dim_, heads, scale, epsilon, residual));
    } else if (op == "ffn") {
      dim_ = weights.size("mlp.fc1.weight", 2, 0);
      const Activation activation = take_activation(description);
      const bool residual = description.take<bool>("residual");
      stage_ = backend().ffn(weights.take_ffn("", dim_, activation, epsilon, residual));
    } else {
      refuse("There is no op '", op, "'.");
    }
    bias_tokens_ = weights.bias_tokens();
  }

 private:
  Batch check(const fv_call& call) const override {
    const Shape shape = shape_of(call.input);
    if (shape.empty() || shape.back() != dim_ || (mixes_tokens_ && shape.size() != 3)) {
      refuse(op_, " takes [", mixes_tokens_ ? "batch, tokens" : "...", ", ", dim_,
             "] with these weights, but got ", to_string(shape), ".");
    }
    if (call.input.dtype != FV_FLOAT32) {
      refuse(op_, " takes float32, but got ", name_of(call.input.dtype), ".");
    }
    const int64_t tokens = mixes_tokens_ && shape[1] != 0 ? shape[1] : 1;
    if (tokens > kMaxTokens) {
      refuse(op_, " takes up to ", kMaxTokens, " tokens, but got ", tokens, ".");
    }
    if (bias_tokens_ != 0 && tokens != bias_tokens_) {
      refuse("The position bias is for ", bias_tokens_, " tokens, but got ", tokens, ".");
    }
    Pass pass{};
    pass.tokens = static_cast<int>(tokens);
    pass.readout = {0, pass.tokens, 0};
    return {element_count(call.input) / (tokens * dim_), pass, shape};
  }

  size_t pass_workspace_bytes(const Pass& pass) const override {
    return stage_->scratch_bytes(pass);
  }

  void run_pass(Pass pass, const fv_tensor& input, float* output, void* workspace) const override {
    pass.scratch = workspace;
    stage_->run(pass, static_cast<const float*>(input.data), output);
  }

  std::string op_;
  bool mixes_tokens_;
  int dim_, bias_tokens_;
  std::unique_ptr<Stage> stage_;
};

}  // namespace

std::unique_ptr<Model> make_single_stage(const std::string& op, Description& description,
                                         NamedWeights& weights, std::unique_ptr<Backend> backend) {
  return std::make_unique<SingleStage>(op, description, weights, std::move(backend));
}

}  // namespace fused_vit
