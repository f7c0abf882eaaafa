#pragma once

#include "base/arithmetic.h"
#include "cpu/simd/vec.h"

namespace fused_vit::cpu::FUSED_VIT_ISA {

constexpr int kCacheLine = 64;

// Brings a run of memory into L2 in equal steps. They must be small: a burst fills the core's queue
// of misses, and stalls it.
class Prefetcher {
 public:
  Prefetcher() = default;
  Prefetcher(const void* start, size_t bytes, int steps)
      : next_(reinterpret_cast<uintptr_t>(start)),
        end_(next_ + bytes),
        step_(ceil_div(bytes, steps)) {}

  FUSED_VIT_INLINE void step() {
    const uintptr_t last = next_ + step_ < end_ ? next_ + step_ : end_;
    for (uintptr_t line = round_up(next_, kCacheLine); line < last; line += kCacheLine)
      __builtin_prefetch(reinterpret_cast<const void*>(line), 0, 2);
    next_ = last;
  }

  // A prefetcher for its next `steps`, which it then skips itself.
  FUSED_VIT_INLINE Prefetcher hand_over(int steps) {
    const Prefetcher before = *this;
    next_ += steps * step_;
    return before;
  }

 private:
  uintptr_t next_ = 0, end_ = 0, step_ = 0;
};

}  // namespace fused_vit::cpu::FUSED_VIT_ISA
