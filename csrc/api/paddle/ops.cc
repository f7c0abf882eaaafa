// The Paddle custom ops. Compiled on first use against the user's own Paddle.
#include "api/paddle/run.h"
#include "paddle/phi/api/ext/op_meta_info.h"

namespace fused_vit {
namespace {

// Whether this thread is inside a Paddle Inference predictor that has shown its weights to nobody.
thread_local bool in_predictor = false;

// `out_shape` is for a static graph, which needs it before any model is packed. `own_weights` says
// that they are a model's parameters, and no inputs or results of the graph: only for those does a
// predictor vouch.
std::vector<Tensor> program_op(const Tensor& x, const Tensor& /*trainable*/,
                               const std::vector<Tensor>& weights,
                               const paddle::optional<Tensor>& positions,
                               const std::string& program, const std::vector<int>& /*out_shape*/,
                               bool own_weights) {
  const OpCall call{x, positions.get_ptr(), weights, own_weights && in_predictor};
  return {run(call, program, [&](const std::vector<fv_tensor>&) { return program; })};
}

std::vector<Shape> program_shape(const Shape&, const Shape&, const std::vector<Shape>&,
                                 const paddle::optional<Shape>&, const std::string&,
                                 const std::vector<int>& out_shape, bool) {
  return {Shape(out_shape.begin(), out_shape.end())};
}

std::vector<DataType> float32_with_positions(const DataType&, const DataType&,
                                             const std::vector<DataType>&,
                                             const paddle::optional<DataType>&) {
  return {DataType::FLOAT32};
}

// The two ops that static models of format 1 hold. Nothing writes them any more.
Tensor run_format_1(const OpCall& call, const std::string& description,
                    const std::vector<int>& readout) {
  std::string key = description;
  for (const int number : readout) key += " " + std::to_string(number);
  return run(call, key, [&](const std::vector<fv_tensor>& weights) {
    const char* program;
    check(fv_translate_format_1(description.c_str(), readout.data(),
                                static_cast<int>(readout.size()), weights.data(),
                                static_cast<int>(weights.size()), &program));
    return std::string(program);
  });
}

std::vector<Tensor> encoder(const Tensor& x, const Tensor& /*trainable*/,
                            const std::vector<Tensor>& weights,
                            const paddle::optional<Tensor>& positions,
                            const std::string& description, const std::vector<int>& readout,
                            const std::vector<int>& /*out_shape*/) {
  const Tensor out =
      run_format_1({x, positions.get_ptr(), weights, in_predictor}, description, readout);
  // This op keeps the axis of the tokens, even if there is only one.
  if (const phi::DDim dims = out.dims(); dims.size() == 2) dense(out).Resize({dims[0], 1, dims[1]});
  return {out};
}

std::vector<Shape> encoder_shape(const Shape& x, const Shape&, const std::vector<Shape>&,
                                 const paddle::optional<Shape>&, const std::string&,
                                 const std::vector<int>&, const std::vector<int>& out_shape) {
  Shape shape{x.empty() ? -1 : x[0]};
  shape.insert(shape.end(), out_shape.begin(), out_shape.end());
  return {shape};
}

std::vector<Tensor> stage(const Tensor& x, const Tensor& /*trainable*/,
                          const std::vector<Tensor>& weights, const std::string& description) {
  return {run_format_1({x, nullptr, weights, /*vouched=*/false}, description, {})};
}

std::vector<Shape> stage_shape(const Shape& x, const Shape&, const std::vector<Shape>&) {
  return {x};
}

std::vector<DataType> stage_dtype(const DataType&, const DataType&, const std::vector<DataType>&) {
  return {DataType::FLOAT32};
}

// Without a gradient op, Paddle would drop gradients silently. A static graph can't have one for a
// list of tensors, so each op also takes Trainable: any one input that wants a gradient, if any
// does.
std::vector<Tensor> refuse_gradient(const Tensor&, const Tensor&) {
  PADDLE_THROW(common::errors::Unimplemented(
      "The fused ViT is for inference and has no gradient. Train the stock model and fuse it "
      "afterwards, or freeze the fused encoder and its input with stop_gradient = True."));
}

// Seals each weight but the last, which is a tensor that nothing shares, if it is like that one.
// Returns 1 for each that it sealed, on the host.
std::vector<Tensor> seal(const std::vector<Tensor>& weights) {
  return {guarded([&] {
    const Tensor own = Device(weights).empty(1, DataType::UINT8);
    const Tensor sealed = empty(weights.size() - 1, DataType::INT64, phi::CPUPlace());
    for (size_t i = 0; i + 1 < weights.size(); ++i) {
      words_of(sealed)[i] = is_unshared(weights[i], weights.back(), own);
      if (words_of(sealed)[i])
        Seals::instance().seal(weights[i].data(), dense(weights[i]).Holder(),
                               /*by_predictor=*/false);
    }
    return sealed;
  })};
}

// On the host.
std::vector<Tensor> checksums(const std::vector<Tensor>& tensors) {
  return {guarded([&] {
    const Device device(tensors);
    std::vector<Weight> weights = weights_of(tensors, device);
    fill_checksums(weights, device, /*in_predictor=*/false);
    const Tensor sums = empty(weights.size(), DataType::INT64, phi::CPUPlace());
    for (size_t i = 0; i < weights.size(); ++i) words_of(sums)[i] = weights[i].checksum;
    return sums;
  })};
}

// Only eager mode calls those two, but Paddle wants these of every op with a list of inputs.
std::vector<Shape> list_shape(const std::vector<Shape>&) { return {{-1}}; }
std::vector<DataType> list_dtype(const std::vector<DataType>&) { return {DataType::INT64}; }

}  // namespace
}  // namespace fused_vit

extern "C" void fused_vit_unseal(const void* address) {
  fused_vit::Seals::instance().unseal(address);
}

extern "C" void fused_vit_set_in_predictor(bool inside) { fused_vit::in_predictor = inside; }

extern "C" void fused_vit_forget(const void* address) {
  fused_vit::PackCache::instance().forget(address);
}

extern "C" void fused_vit_pin(const void* address, const char* name) {
  fused_vit::PackCache::instance().pin(address, name);
}

extern "C" void fused_vit_unpin(const char* name) { fused_vit::PackCache::instance().unpin(name); }

PD_BUILD_OP(fused_vit_program)
    .Inputs({"X", "Trainable", paddle::Vec("Weights"), paddle::Optional("Positions")})
    .Outputs({"Out"})
    .Attrs({"program: std::string", "out_shape: std::vector<int>", "own_weights: bool"})
    .SetKernelFn(PD_KERNEL(fused_vit::program_op))
    .SetInferShapeFn(PD_INFER_SHAPE(fused_vit::program_shape))
    .SetInferDtypeFn(PD_INFER_DTYPE(fused_vit::float32_with_positions));

PD_BUILD_GRAD_OP(fused_vit_program)
    .Inputs({"Trainable", paddle::Grad("Out")})
    .Outputs({paddle::Grad("Trainable")})
    .SetKernelFn(PD_KERNEL(fused_vit::refuse_gradient));

PD_BUILD_OP(fused_vit_encoder)
    .Inputs({"X", "Trainable", paddle::Vec("Weights"), paddle::Optional("Positions")})
    .Outputs({"Out"})
    .Attrs({"description: std::string", "readout: std::vector<int>", "out_shape: std::vector<int>"})
    .SetKernelFn(PD_KERNEL(fused_vit::encoder))
    .SetInferShapeFn(PD_INFER_SHAPE(fused_vit::encoder_shape))
    .SetInferDtypeFn(PD_INFER_DTYPE(fused_vit::float32_with_positions));

PD_BUILD_GRAD_OP(fused_vit_encoder)
    .Inputs({"Trainable", paddle::Grad("Out")})
    .Outputs({paddle::Grad("Trainable")})
    .SetKernelFn(PD_KERNEL(fused_vit::refuse_gradient));

PD_BUILD_OP(fused_vit_stage)
    .Inputs({"X", "Trainable", paddle::Vec("Weights")})
    .Outputs({"Out"})
    .Attrs({"description: std::string"})
    .SetKernelFn(PD_KERNEL(fused_vit::stage))
    .SetInferShapeFn(PD_INFER_SHAPE(fused_vit::stage_shape))
    .SetInferDtypeFn(PD_INFER_DTYPE(fused_vit::stage_dtype));

PD_BUILD_GRAD_OP(fused_vit_stage)
    .Inputs({"Trainable", paddle::Grad("Out")})
    .Outputs({paddle::Grad("Trainable")})
    .SetKernelFn(PD_KERNEL(fused_vit::refuse_gradient));

PD_BUILD_OP(fused_vit_seal)
    .Inputs({paddle::Vec("Weights")})
    .Outputs({"Out"})
    .SetKernelFn(PD_KERNEL(fused_vit::seal))
    .SetInferShapeFn(PD_INFER_SHAPE(fused_vit::list_shape))
    .SetInferDtypeFn(PD_INFER_DTYPE(fused_vit::list_dtype));

PD_BUILD_OP(fused_vit_checksums)
    .Inputs({paddle::Vec("Weights")})
    .Outputs({"Out"})
    .SetKernelFn(PD_KERNEL(fused_vit::checksums))
    .SetInferShapeFn(PD_INFER_SHAPE(fused_vit::list_shape))
    .SetInferDtypeFn(PD_INFER_DTYPE(fused_vit::list_dtype));
