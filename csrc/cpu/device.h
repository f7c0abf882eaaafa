#pragma once

#include <memory>

#include "cpu/dispatch.h"
#include "model/model.h"

namespace fused_vit::cpu {

std::unique_ptr<Model> make_model(const Choice& choice, const ModelSource& source);

}  // namespace fused_vit::cpu
