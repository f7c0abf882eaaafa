#pragma once

#include "cuda/backend.h"

namespace fused_vit::cuda {

// Runs a tiny encoder on this backend and on the CPU in the same precision. Throws if they differ.
void check_against_cpu(std::unique_ptr<Backend> backend, int device, const Choice& choice);

}  // namespace fused_vit::cuda
