// One call of a program from Paddle: find or pack its model, allocate, and call the core.
#pragma once

#include "api/paddle/checksums.h"

namespace fused_vit {

struct OpCall {
  const Tensor& input;
  const Tensor* positions;
  const std::vector<Tensor>& weights;
  bool vouched;  // by a predictor, that nobody can have written to the weights
};

inline Packed pack(const std::string& program, const Ingredients& from, fv_place place) {
  std::vector<fv_tensor> views;
  std::vector<uint64_t> versions;
  for (const Weight& weight : from.weights) {
    // With the address, so that only the slices of one model share layers, and copies don't.
    versions.push_back(weight.checksum + reinterpret_cast<uintptr_t>(weight.view.data));
    views.push_back(weight.view);
    if (!weight.has_values) views.back().data = nullptr;
  }
  std::vector<const fv_model*> donors;
  for (const Packed& donor : from.donors) donors.push_back(donor.get());

  fv_source source{};
  source.program = program.c_str();
  source.weights = views.data();
  source.weight_count = static_cast<int>(views.size());
  source.place = place;
  source.versions = versions.data();
  source.donors = donors.data();
  source.donor_count = static_cast<int>(donors.size());
  fv_model* model;
  check(fv_model_create(&source, &model));
  return {model, fv_model_destroy};
}

// An op has a fixed number of results, so several outputs are stacked along a new first axis.
inline Tensor run_packed(const fv_model& model, const fv_call& call, const Device& device) {
  const int count = fv_model_output_count(&model);
  std::vector<fv_shape> shapes(count);
  size_t workspace_bytes;
  check(fv_model_plan(&model, &call, shapes.data(), &workspace_bytes));
  Shape shape(shapes[0].sizes, shapes[0].sizes + shapes[0].rank);
  for (const fv_shape& other : shapes) {
    if (Shape(other.sizes, other.sizes + other.rank) != shape)
      PADDLE_THROW(common::errors::InvalidArgument("An op's outputs must all have one shape."));
  }
  if (count > 1) shape.insert(shape.begin(), count);

  const phi::DDim dims = common::make_ddim(shape);
  // At least one element: Paddle 3.0 refuses an output without memory, even an empty one.
  Tensor out = device.empty(std::max<int64_t>(1, common::product(dims)), DataType::FLOAT32);
  dense(out).Resize(dims);
  if (out.numel() == 0) return out;
  std::vector<float*> outputs;
  for (int i = 0; i < count; ++i) outputs.push_back(out.data<float>() + out.numel() / count * i);
  Tensor workspace;
  if (device.is_gpu()) workspace = device.empty(workspace_bytes, DataType::UINT8);
  check(fv_model_run(&model, &call, outputs.data(),
                     workspace.defined() ? workspace.data() : nullptr, workspace_bytes));
  return out;
}

// The graph itself reads the weights on each replay, and gives NaN if they have changed.
inline Tensor capture(const std::string& key, std::vector<Weight> weights, const fv_call& call,
                      const Device& device) {
  const Packed model = PackCache::instance().capture(key, weights);
  if (!model) {
    PADDLE_THROW(common::errors::InvalidArgument(
        "Weights can't be packed while a CUDA graph is captured. Run the model once before."));
  }
  Tensor out = run_packed(*model, call, device);
  uint64_t total = 0;
  for (const Weight& weight : weights) total += weight.checksum;
  const Tensor sums = read_checksums(views_of(weights), device);
  check(fv_spoil_if_changed(words_of(sums), static_cast<int>(weights.size()), total,
                            out.data<float>(), out.numel(), device.core_place()));
  return out;
}

// After drop_float_weights(), a program comes behind a line with the name of its pinned model.
inline Packed find_pinned(const std::string& text, fv_place place) {
  if (text.rfind("pinned=", 0) != 0) return nullptr;
  const size_t end = text.find('\n');
  const std::string program = text.substr(end + 1);
  return PackCache::instance().find_pinned(
      text.substr(0, end), program,
      [&](const Ingredients& from) { return pack(program, from, place); });
}

// `key` stands for the text that program_of(weights) gives, which only packing needs.
template <class ProgramOf>
Tensor run(const OpCall& op, const std::string& key, ProgramOf program_of) {
  return guarded([&] {
    const Device device(op.weights);
    const fv_place where = device.core_place();
    const Tensor input = device.fetch(op.input);
    const Tensor positions = op.positions ? device.fetch(*op.positions) : Tensor();
    fv_call call{};
    call.input = view_of(input, "The input", device.place());
    if (op.positions) call.positions = view_of(positions, "pos_embed", device.place());
    call.threads = fv_num_threads();
    call.stream = where.stream;
    if (const Packed pinned = find_pinned(key, where)) return run_packed(*pinned, call, device);

    std::vector<Weight> weights = weights_of(op.weights, device);
    if (device.is_capturing()) return capture(key, weights, call, device);
    fill_checksums(weights, device, op.vouched);
    const Packed model = PackCache::instance().find(
        key, weights,
        [&](const Ingredients& from) { return pack(program_of(views_of(weights)), from, where); },
        [&](const std::vector<Weight>& some) { return read_in_full(some, device); });
    return run_packed(*model, call, device);
  });
}

}  // namespace fused_vit
