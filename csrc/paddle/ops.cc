// The Paddle custom ops: check, allocate, call the core. Compiled on first use against the user's
// own Paddle.
#include "checksums.h"
#include "paddle/phi/api/ext/op_meta_info.h"

namespace fused_vit {
namespace {

// Whether this thread is inside a Paddle Inference predictor that has shown its weights to nobody.
thread_local bool in_predictor = false;

Packed pack(const std::string& description, const std::vector<Weight>& weights, fv_place place) {
  fv_model* model;
  check(fv_model_create(description.c_str(), views_of(weights).data(),
                        static_cast<int>(weights.size()), place, &model));
  return {model, fv_model_destroy};
}

Tensor run_packed(const fv_model& model, const fv_call& call, const phi::Place& place) {
  fv_plan plan;
  check(fv_model_plan(&model, &call, &plan));
  const phi::DDim shape(plan.shape, plan.rank);
  // At least one element: Paddle 3.0 refuses an output without memory, even an empty one.
  Tensor out = empty(std::max<int64_t>(1, common::product(shape)), DataType::FLOAT32, place);
  dense(out).Resize(shape);
  if (out.numel() == 0) return out;
  Tensor workspace;
  if (place.GetType() != phi::AllocationType::CPU)
    workspace = empty(plan.workspace_bytes, DataType::UINT8, place);
  check(fv_model_run(&model, &call, out.data<float>(),
                     workspace.defined() ? workspace.data() : nullptr, plan.workspace_bytes));
  return out;
}

// The graph itself reads the weights on each replay, and gives NaN if they have changed.
Tensor capture(const std::string& description, std::vector<Weight> weights, const fv_call& call,
               const phi::Place& place) {
  const Packed model = PackCache::instance().capture(description, weights);
  if (!model) {
    PADDLE_THROW(common::errors::InvalidArgument(
        "Weights can't be packed while a CUDA graph is captured. Run the model once before."));
  }
  Tensor out = run_packed(*model, call, place);
  uint64_t total = 0;
  for (const Weight& weight : weights) total += weight.checksum;
  const Tensor sums = read_checksums(views_of(weights), place);
  check(fv_spoil_if_changed(words_of(sums), static_cast<int>(weights.size()), total,
                            out.data<float>(), out.numel(), place_of(place)));
  return out;
}

Tensor run(const std::string& description, const std::vector<Tensor>& tensors, const Tensor& x,
           const Tensor* positions, fv_readout readout, bool vouched) {
  return guarded([&] {
    const phi::Place place = place_of_weights(tensors);
    const fv_place where = place_of(place);
    const fv_call call{view_of(x, "The input", place),
                       positions ? view_of(*positions, "pos_embed", place) : fv_tensor{},
                       readout,
                       fv_num_threads(),
                       where.stream,
                       nullptr};
    PackCache& cache = PackCache::instance();
    if (const Packed pinned = cache.find_pinned(description))
      return run_packed(*pinned, call, place);
    std::vector<Weight> weights = weights_of(tensors, place);
    int capturing;
    check(fv_is_capturing(where, &capturing));
    if (capturing) return capture(description, weights, call, place);
    fill_checksums(weights, place, vouched);
    const Packed model = cache.find(
        description, weights, [&] { return pack(description, weights, where); },
        [&](const std::vector<Weight>& some) { return read_in_full(some, place); });
    return run_packed(*model, call, place);
  });
}

// `readout` is fv_readout's three numbers. `out_shape` is the output's shape after the batch,
// which a static graph needs before any model is packed.
std::vector<Tensor> encoder(const Tensor& x, const Tensor& /*trainable*/,
                            const std::vector<Tensor>& weights,
                            const paddle::optional<Tensor>& positions,
                            const std::string& description, const std::vector<int>& readout,
                            const std::vector<int>& /*out_shape*/) {
  if (readout.size() != 3) {
    PADDLE_THROW(common::errors::InvalidArgument("readout must hold 3 numbers."));
  }
  return {run(description, weights, x, positions.get_ptr(), {readout[0], readout[1], readout[2]},
              in_predictor)};
}

std::vector<Shape> encoder_shape(const Shape& x, const Shape&, const std::vector<Shape>&,
                                 const paddle::optional<Shape>&, const std::string&,
                                 const std::vector<int>&, const std::vector<int>& out_shape) {
  Shape shape{x.empty() ? -1 : x[0]};
  shape.insert(shape.end(), out_shape.begin(), out_shape.end());
  return {shape};
}

std::vector<DataType> encoder_dtype(const DataType&, const DataType&, const std::vector<DataType>&,
                                    const paddle::optional<DataType>&) {
  return {DataType::FLOAT32};
}

// Its weights may be a graph's inputs or results, so a predictor does not vouch for them.
std::vector<Tensor> stage(const Tensor& x, const Tensor& /*trainable*/,
                          const std::vector<Tensor>& weights, const std::string& description) {
  return {run(description, weights, x, nullptr, {}, /*vouched=*/false)};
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
    const Tensor own = empty(1, DataType::UINT8, place_of_weights(weights));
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
    const phi::Place place = place_of_weights(tensors);
    std::vector<Weight> weights = weights_of(tensors, place);
    fill_checksums(weights, place, /*in_predictor=*/false);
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

PD_BUILD_OP(fused_vit_encoder)
    .Inputs({"X", "Trainable", paddle::Vec("Weights"), paddle::Optional("Positions")})
    .Outputs({"Out"})
    .Attrs({"description: std::string", "readout: std::vector<int>", "out_shape: std::vector<int>"})
    .SetKernelFn(PD_KERNEL(fused_vit::encoder))
    .SetInferShapeFn(PD_INFER_SHAPE(fused_vit::encoder_shape))
    .SetInferDtypeFn(PD_INFER_DTYPE(fused_vit::encoder_dtype));

PD_BUILD_GRAD_OP(fused_vit_encoder)
    .Inputs({"Trainable", paddle::Grad("Out")})
    .Outputs({paddle::Grad("Trainable")})
    .SetKernelFn(PD_KERNEL(fused_vit::refuse_gradient));

// layer_norm, qkv_attention or ffn, as the description says.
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
