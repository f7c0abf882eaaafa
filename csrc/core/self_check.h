// A tiny encoder that shows whether some kernels work on this hardware, in about a millisecond.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "core/model.h"
#include "core/precision.h"

namespace fused_vit::self_check {

std::unique_ptr<Model> build(std::unique_ptr<Backend> backend, Precision precision);

// On pixels in host memory, for all tokens.
fv_call call();
std::vector<float> run_on_host(const Model& model);

// A token's relative error, if any has more than the precision's rounding can explain.
std::optional<double> mismatch(const std::vector<float>& actual, const std::vector<float>& expected,
                               Precision precision);

}  // namespace fused_vit::self_check
