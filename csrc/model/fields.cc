#include "model/fields.h"

namespace fused_vit {

std::vector<std::string> split(const std::string& text, char separator) {
  std::vector<std::string> parts;
  std::istringstream stream(text);
  for (std::string part; std::getline(stream, part, separator);) parts.push_back(part);
  return parts;
}

Fields::Fields(const std::string& line) {
  std::istringstream fields(line);
  for (std::string field; fields >> field;) {
    const size_t equals = field.find('=');
    if (equals == std::string::npos) refuse("'", field, "' is no key=value field.");
    if (!fields_.emplace(field.substr(0, equals), field.substr(equals + 1)).second)
      refuse("The model's program has '", field.substr(0, equals), "' twice on one line.");
  }
}

void Fields::take_format(int expected) {
  if (const int format = take<int>("format"); format != expected) {
    refuse("This model is in format ", format, ", but this op of paddle_fused_vit reads format ",
           expected, ". Upgrade paddle_fused_vit, or save the model again with this version.");
  }
}

void Fields::check_all_taken() const {
  if (!fields_.empty()) {
    refuse("The model's program has the unknown field '", fields_.begin()->first,
           "'. Upgrade paddle_fused_vit.");
  }
}

}  // namespace fused_vit
