// Rounding of sizes.
#pragma once

#include <cstddef>
#include <cstdint>

namespace fused_vit {

template <class T>
constexpr T ceil_div(T value, int64_t divisor) {
  return static_cast<T>((value + divisor - 1) / divisor);
}

template <class T>
constexpr T round_up(T value, int64_t multiple) {
  return static_cast<T>(ceil_div(value, multiple) * multiple);
}

}  // namespace fused_vit
