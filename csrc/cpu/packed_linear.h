// A linear layer in the layout of some kernels, and the memory that holds it.
#pragma once

#include "base/pages.h"
#include "cpu/kernels.h"

namespace fused_vit::cpu {

class PackedLinear {
 public:
  // With `group` and `group_stride`, each run of `group` inputs starts at a multiple of the stride.
  PackedLinear(const Kernels& kernels, const LinearWeights& linear, int group = 1,
               int group_stride = 1);

  const Kernels& kernels() const { return kernels_; }
  const PackedWeights& view() const { return view_; }
  int inputs() const { return view_.inputs; }

 private:
  const Kernels& kernels_;
  Pages memory_;
  PackedWeights view_;
};

}  // namespace fused_vit::cpu
