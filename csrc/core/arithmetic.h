// Sizes and buffer layout.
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

// Cuts a workspace into buffers. Without memory it only counts, so one function can both size a
// workspace and lay it out.
class Arena {
 public:
  static constexpr size_t kAlignment = 256;  // whole cache lines, and what cuBLASLt prefers

  explicit Arena(void* memory = nullptr) : base_(reinterpret_cast<uintptr_t>(memory)) {}

  template <class T = char>
  T* take(size_t count) {
    T* buffer = reinterpret_cast<T*>(base_ + used_);
    used_ += round_up(count * sizeof(T), kAlignment);
    return buffer;
  }

  size_t used() const { return used_; }

 private:
  uintptr_t base_;
  size_t used_ = 0;
};

}  // namespace fused_vit
