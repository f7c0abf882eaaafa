#pragma once

#include "cuda/linear.h"
#include "model/model.h"

namespace fused_vit::cuda {

// `precision` is never kAuto.
std::unique_ptr<Model> make_unchecked_model(const ModelSource& source, Precision precision,
                                            const Card& card, Route route);

}  // namespace fused_vit::cuda
