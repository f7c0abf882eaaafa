#pragma once

#include <memory>

#include "core/backend.h"
#include "cpu/tiers.h"

namespace fused_vit::cpu {

std::unique_ptr<Backend> make_backend(const Choice& choice);

}  // namespace fused_vit::cpu
