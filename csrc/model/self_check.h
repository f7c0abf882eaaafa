// A tiny encoder that shows whether some kernels work on this hardware, in about a millisecond.
#pragma once

#include <optional>
#include <vector>

#include "model/model.h"

namespace fused_vit::self_check {

// Its weights are in host memory, and so are the pixels of its call.
ModelSource source(Precision precision);
fv_call call();

std::vector<float> run_on_host(const Model& model);

// A token's relative error, if any has more than the precision's rounding can explain.
std::optional<double> mismatch(const std::vector<float>& actual, const std::vector<float>& expected,
                               Precision precision);

}  // namespace fused_vit::self_check
