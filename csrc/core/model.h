// A model is stages in a row: the whole encoder, or one stage on its own.
#pragma once

#include <memory>
#include <vector>

#include "core/backend.h"
#include "core/description.h"
#include "core/weights.h"

namespace fused_vit {

class Model {
 public:
  virtual ~Model() = default;

  fv_plan plan(const fv_call& call) const;
  void run(const fv_call& call, float* output, void* workspace, size_t workspace_bytes) const;

 protected:
  explicit Model(std::unique_ptr<Backend> backend) : backend_(std::move(backend)) {}

  // A checked call, as items that don't depend on each other: images, or rows.
  struct Batch {
    int64_t items;
    Pass pass;  // for all but `images`, `pixels` and `scratch`
    Shape output_shape;
  };

  virtual Batch check(const fv_call& call) const = 0;
  virtual size_t pass_workspace_bytes(const Pass& pass) const = 0;
  // `input` and `output` start at the pass's first item.
  virtual void run_pass(Pass pass, const fv_tensor& input, float* output,
                        void* workspace) const = 0;

  const Backend& backend() const { return *backend_; }

 private:
  Batch divide(const fv_call& call) const;

  std::unique_ptr<Backend> backend_;
};

std::unique_ptr<Model> make_encoder(Description& description, NamedWeights& weights,
                                    std::unique_ptr<Backend> backend);
std::unique_ptr<Model> make_single_stage(const std::string& op, Description& description,
                                         NamedWeights& weights, std::unique_ptr<Backend> backend);

// Shared by both.
constexpr int kMaxTokens = 1 << 16;  // a 4096x4096 image in 16x16 patches
Activation take_activation(Description& description);

}  // namespace fused_vit
