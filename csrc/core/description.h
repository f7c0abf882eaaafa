// The text that says what a model computes. Saved static graphs hold it, so it is a stored format.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "core/error.h"

namespace fused_vit {

class Description {
 public:
  static constexpr int kFormat = 1;

  explicit Description(const std::string& text);

  // Each field is taken once. Without a fallback it must be there.
  template <class T>
  T take(const std::string& key, std::optional<T> fallback = std::nullopt) {
    auto field = fields_.extract(key);
    if (!field && fallback) return *fallback;
    if (!field) refuse("The model's description lacks '", key, "'.");
    std::istringstream text(field.mapped());
    text.imbue(std::locale::classic());
    T value{};
    if (!(text >> value) || !text.eof()) refuse("'", field.mapped(), "' is no valid ", key, ".");
    return value;
  }

  // A field that nothing took is an option that this version would silently ignore.
  void check_all_taken() const;

 private:
  std::map<std::string, std::string> fields_;
};

}  // namespace fused_vit
