#pragma once

#include <locale>
#include <sstream>
#include <stdexcept>
#include <string>

namespace fused_vit {

template <class... Parts>
std::string join(const Parts&... parts) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  (text << ... << parts);
  return text.str();
}

// The C interface turns this into FV_INVALID_ARGUMENT.
template <class... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  throw std::invalid_argument(join(parts...));
}

// The enumerator at the place of `name` in `names`.
template <class Enum, size_t Count>
Enum parse_enum(const char* what, const std::string& name, const char* const (&names)[Count]) {
  std::string choices;
  for (size_t i = 0; i < Count; ++i) {
    if (name == names[i]) return static_cast<Enum>(i);
    choices += join(i == 0 ? "" : ", ", names[i]);
  }
  refuse(what, " must be one of ", choices, ", but got '", name, "'.");
}

}  // namespace fused_vit
