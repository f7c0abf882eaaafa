// Saved static models in format 1 hold no program. They list PaddleClas's names of their weights,
// which imply the layers. This is the one place that knows those names.
#pragma once

#include <string>
#include <vector>

#include "base/types.h"

namespace fused_vit {

// The program for a description. `readout` is that of the encoder op: the first token that is read,
// their count or 0 for all the rest, and 1 for their mean. Only the weights' shapes are used.
std::string translate_format_1(const std::string& description, const std::vector<int>& readout,
                               const std::vector<fv_tensor>& weights);

}  // namespace fused_vit
