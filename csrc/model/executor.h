// Packs a program's layers for one device, and walks them.
#pragma once

#include <algorithm>
#include <chrono>

#include "model/balance.h"
#include "model/layers.h"
#include "model/model.h"

namespace fused_vit {

template <class Types>
class Executor final : public Model {
 public:
  Executor(std::unique_ptr<const Device<Types>> device, const ModelSource& source)
      : Model(source.program), device_(std::move(device)) {
    for (const LayerSpec& spec : program().layers) {
      const std::string identity = identity_of(spec, source.versions);
      std::shared_ptr<const Layer<Types>> layer = borrow(identity, source.donors);
      if (!layer) {
        LayerWeights weights(program(), spec, source.weights);
        balance(spec, weights);
        layer = std::visit(LayerFactory<Types>{{*device_, weights}}, spec.details);
      }
      layers_.push_back({layer, identity});
    }
  }

 private:
  using Clock = std::chrono::steady_clock;

  // Empty if nothing says which values the weights have.
  std::string identity_of(const LayerSpec& spec, const std::vector<uint64_t>& versions) const {
    if (versions.empty()) return "";
    std::string identity = device_->name() + " " + spec.signature;
    for (const WeightIndex index : spec.weights) identity += " " + std::to_string(versions[index]);
    return identity;
  }

  static std::shared_ptr<const Layer<Types>> borrow(const std::string& identity,
                                                    const std::vector<const Model*>& donors) {
    for (const Model* model : donors) {
      const auto* donor = dynamic_cast<const Executor*>(model);  // null: another kind of device
      if (!donor || identity.empty()) continue;
      for (const PackedLayer& packed : donor->layers_) {
        if (packed.identity == identity) return packed.layer;
      }
    }
    return nullptr;
  }

  PassLimits limits(int threads) const override { return device_->limits(threads); }

  size_t scratch_bytes(const Pass& pass) const override {
    size_t most = 0;
    for (const ScheduledLayer& next : pass.schedule.layers) {
      most = std::max(most, device_->scratch_bytes(*layers_[next.layer].layer,
                                                   arguments_of(next, pass), pass.call.threads));
    }
    return most;
  }

  void run_pass(const Pass& pass) const override {
    const Resources resources{pass.call.threads, pass.scratch, pass.call.stream};
    device_->run_pass(key_of(pass), [&] { run_layers(pass, resources); }, resources);
  }

  // The buffers lie before the scratch, at distances that the shapes decide.
  static PassKey key_of(const Pass& pass) {
    const auto address = [](const void* memory) { return reinterpret_cast<intptr_t>(memory); };
    PassKey key{address(pass.scratch)};
    for (const float* output : pass.outputs) key.push_back(address(output));
    for (const fv_tensor& tensor : {pass.call.input, pass.call.positions}) {
      key.insert(key.end(), {address(tensor.data), tensor.dtype, tensor.rank});
      key.insert(key.end(), tensor.shape, tensor.shape + tensor.rank);
    }
    return key;
  }

  void run_layers(const Pass& pass, const Resources& resources) const {
    double* const seconds = pass.call.layer_seconds;
    typename Types::PendingAdd pending{};
    for (const ScheduledLayer& next : pass.schedule.layers) {
      const auto start = seconds ? Clock::now() : Clock::time_point{};
      LayerArguments<Types> arguments = arguments_of(next, pass);
      arguments.in.pending = pending;
      device_->run(*layers_[next.layer].layer, arguments, resources);
      pending = arguments.out.pending;
      if (seconds)
        seconds[next.layer] += std::chrono::duration<double>(Clock::now() - start).count();
    }
  }

  static LayerArguments<Types> arguments_of(const ScheduledLayer& next, const Pass& pass) {
    const LayerShapes& shapes = pass.schedule.shapes.layers[next.layer];
    LayerArguments<Types> arguments{};
    arguments.in = stream_at(next.in, shapes.in, pass);
    arguments.other = stream_at(next.other, shapes.in, pass);
    arguments.out = stream_at(next.out, shapes.out, pass);
    arguments.out.may_defer = next.may_defer;
    arguments.keep = shapes.keep;
    arguments.images = pass.call.input;
    arguments.positions = pass.call.positions;
    return arguments;
  }

  static Stream<Types> stream_at(Location location, const ItemShape& shape, const Pass& pass) {
    Stream<Types> stream{pass.items, shape.tokens, shape.dim, nullptr, nullptr};
    if (!pass.scratch) return stream;
    if (location.kind == Location::kInput) {
      stream.values = static_cast<const float*>(pass.call.input.data);
    } else {
      const auto& memory = location.kind == Location::kOutput ? pass.outputs : pass.buffers;
      stream.values = stream.storage = memory[location.index];
    }
    return stream;
  }

  struct PackedLayer {
    std::shared_ptr<const Layer<Types>> layer;
    std::string identity;
  };

  std::unique_ptr<const Device<Types>> device_;
  std::vector<PackedLayer> layers_;
};

}  // namespace fused_vit
