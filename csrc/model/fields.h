// One line of a program: key=value fields, joined by spaces.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/error.h"

namespace fused_vit {

std::vector<std::string> split(const std::string& text, char separator);

template <class T>
T parse_value(const std::string& key, const std::string& text) {
  std::istringstream stream(text);
  stream.imbue(std::locale::classic());
  T value{};
  if (!(stream >> value) || !stream.eof()) refuse("'", text, "' is no valid ", key, ".");
  return value;
}

class Fields {
 public:
  explicit Fields(const std::string& line);

  bool has(const std::string& key) const { return fields_.count(key) != 0; }

  // Each field is taken once. Without a fallback it must be there.
  template <class T>
  T take(const std::string& key, std::optional<T> fallback = std::nullopt) {
    auto field = fields_.extract(key);
    if (field) return parse_value<T>(key, field.mapped());
    if (!fallback) refuse("The model's program lacks '", key, "'.");
    return *fallback;
  }

  // Values joined by commas. None if the field is absent.
  template <class T>
  std::vector<T> take_list(const std::string& key) {
    std::vector<T> values;
    for (const std::string& part : split(take<std::string>(key, ""), ','))
      values.push_back(parse_value<T>(key, part));
    return values;
  }

  void take_format(int expected);

  // A field that nothing took is an option that this version would silently ignore.
  void check_all_taken() const;

 private:
  std::map<std::string, std::string> fields_;
};

}  // namespace fused_vit
