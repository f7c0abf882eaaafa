// A program with its weights packed, on any device. It cuts a batch into passes.
#pragma once

#include <vector>

#include "base/arena.h"
#include "model/device.h"
#include "model/schedule.h"

namespace fused_vit {

class Model;

struct ModelSource {
  Program program;
  WeightSource weights;

  // A layer is not packed again if a donor has one with the same signature and the same versions of
  // its weights. That is how the slices of one model share their memory.
  std::vector<uint64_t> versions{};  // empty, or one for each weight, to stand for its values
  std::vector<const Model*> donors{};
};

class Model {
 public:
  virtual ~Model() = default;

  // All that can be worked out about a call without running it.
  struct Plan {
    Schedule schedule;
    int pass_items;  // as few passes as the device's limits allow, all of about this size
    size_t workspace_bytes;
  };

  const Program& program() const { return program_; }
  Plan plan(const fv_call& call) const;
  void run(const Plan& plan, const fv_call& call, float* const* outputs, void* workspace,
           size_t workspace_bytes) const;

 protected:
  explicit Model(Program program) : program_(std::move(program)) {}

  // Some items on their way through all the layers. Each pointer is to the first of them.
  struct Pass {
    const Schedule& schedule;
    int items;
    fv_call call;
    std::vector<float*> outputs{}, buffers{};  // empty while the scratch is being sized
    void* scratch = nullptr;
  };

  virtual PassLimits limits(int threads) const = 0;
  virtual size_t scratch_bytes(const Pass& pass) const = 0;
  virtual void run_pass(const Pass& pass) const = 0;

 private:
  size_t workspace_bytes(const Schedule& schedule, const fv_call& call, int items) const;

  Program program_;
};

}  // namespace fused_vit
