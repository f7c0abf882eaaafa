#pragma once

#include "base/arithmetic.h"

namespace fused_vit {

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

  bool only_counts() const { return base_ == 0; }
  size_t used() const { return used_; }

 private:
  uintptr_t base_;
  size_t used_ = 0;
};

}  // namespace fused_vit
