// The checksums of an op's weights: from a weight's seal if it has one, or else by reading it.
#pragma once

#include <typeinfo>

#include "api/paddle/device.h"
#include "api/paddle/pack_cache.h"
#include "api/paddle/seals.h"

namespace fused_vit {

// Without their checksums.
inline std::vector<Weight> weights_of(const std::vector<Tensor>& tensors, const Device& device) {
  std::vector<Weight> weights;
  weights.reserve(tensors.size());
  for (const Tensor& tensor : tensors) {
    const fv_tensor view = view_of(tensor, "A weight", device.place());
    weights.push_back({view, dense(tensor).Holder(), 0});
  }
  return weights;
}

inline std::vector<fv_tensor> views_of(const std::vector<Weight>& weights) {
  std::vector<fv_tensor> views;
  for (const Weight& weight : weights) views.push_back(weight.view);
  return views;
}

inline uint64_t* words_of(const Tensor& tensor) {
  return static_cast<uint64_t*>(dense(tensor).data());
}

// One int64 for each view, on the device. A GPU only queues the work.
inline Tensor read_checksums(const std::vector<fv_tensor>& views, const Device& device) {
  const Tensor sums = device.empty(views.size(), DataType::INT64);
  check(fv_checksum(views.data(), static_cast<int>(views.size()), words_of(sums),
                    device.core_place()));
  return sums;
}

// The same weights with their checksums, whatever their seals say. On a GPU this waits.
inline std::vector<Weight> read_in_full(std::vector<Weight> weights, const Device& device) {
  const Tensor sums = device.to_host(read_checksums(views_of(weights), device));
  for (size_t i = 0; i < weights.size(); ++i) weights[i].checksum = words_of(sums)[i];
  return weights;
}

// With `in_predictor`, they are a predictor's own, which nobody has been given a way to.
inline void fill_checksums(std::vector<Weight>& weights, const Device& device, bool in_predictor) {
  std::vector<Weight> unknown;
  std::vector<std::pair<Weight*, std::shared_ptr<Seal>>> waiting;
  for (Weight& weight : weights) {
    std::shared_ptr<Seal> seal = Seals::instance().find(weight.view.data);
    if (!seal && in_predictor)
      seal = Seals::instance().seal(weight.view.data, weight.memory, /*by_predictor=*/true);
    if (seal && seal->by_predictor && !in_predictor) seal = nullptr;
    weight.checksum = seal ? seal->checksum.load() : 0;
    if (weight.checksum != 0) continue;
    unknown.push_back(weight);
    waiting.emplace_back(&weight, seal);
  }
  if (unknown.empty()) return;
  unknown = read_in_full(std::move(unknown), device);
  for (size_t i = 0; i < unknown.size(); ++i) {
    const auto& [weight, seal] = waiting[i];
    weight->checksum = unknown[i].checksum;
    if (seal) seal->checksum = weight->checksum;
  }
}

// Whether nothing but this one Python object leads to the tensor's memory: no view or other tensor,
// and no NumPy array or other library that lent it. `unshared` is a tensor that is known to be so,
// and that came to the op the same way. `own` has memory from Paddle's allocator for this place.
inline bool is_unshared(const Tensor& tensor, const Tensor& unshared, const Tensor& own) {
  if (!tensor.is_dense_tensor() || !tensor.initialized()) return false;
  const auto &memory = dense(tensor).Holder(), &own_memory = dense(own).Holder();
  const phi::Allocation &allocation = *memory, &own_allocation = *own_memory;
  return tensor.impl().use_count() == unshared.impl().use_count() && memory.use_count() == 1 &&
         typeid(allocation) == typeid(own_allocation);
}

}  // namespace fused_vit
