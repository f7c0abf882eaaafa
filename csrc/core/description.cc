#include "core/description.h"

namespace fused_vit {

Description::Description(const std::string& text) {
  std::istringstream fields(text);
  for (std::string field; fields >> field;) {
    const size_t equals = field.find('=');
    if (equals == std::string::npos) refuse("'", field, "' is no key=value field.");
    fields_[field.substr(0, equals)] = field.substr(equals + 1);
  }
  const int format = take<int>("format");
  if (format != kFormat) {
    refuse("This model is in format ", format, ", but this paddle_fused_vit reads format ", kFormat,
           ". Upgrade paddle_fused_vit, or save the model again with this version.");
  }
}

void Description::check_all_taken() const {
  if (!fields_.empty()) {
    refuse("The model's description has the unknown field '", fields_.begin()->first,
           "'. Upgrade paddle_fused_vit.");
  }
}

}  // namespace fused_vit
