#pragma once

#include "cuda/linear.h"

namespace fused_vit::cuda {

std::unique_ptr<Backend> make_stages(int device, int capability, Precision precision, Route route);

}  // namespace fused_vit::cuda
