// The most that an engine can do: its inner loop alone, on operands in the L1 cache.
#pragma once

#include "base/thread_pool.h"
#include "cpu/engines/operands.h"

namespace fused_vit::cpu::FUSED_VIT_ISA {

// Returns the FLOP that it stands for.
template <class Engine>
double multiply_in_l1() {
  using Element = typename Engine::Element;
  constexpr int kRows = Engine::kTileRows, kCols = Engine::kTileCols;
  constexpr int kDepth = 512 / sizeof(Element) / Engine::kPlanes, kRepeats = 1000;
  struct Buffers {
    alignas(kCacheLine) Element left[Left<Engine>::elements(kRows, kDepth)];
    alignas(kCacheLine) char right[Right<Engine>::bytes(kDepth, kCols)];
    alignas(kCacheLine) float sums[kRows][kCols];
  };
  auto& [left_memory, right, sums] = on_thread_scratch<Buffers>();
  // Ordinary numbers in every type; zeros would let the core run at a higher clock.
  std::memset(left_memory, 0x3d, sizeof left_memory);
  std::memset(right, 0x3e, sizeof right);
  const Left<Engine> left(left_memory, kDepth);
  [[maybe_unused]] const typename Engine::Session session;
  for (int i = 0; i < kRepeats; ++i) {
    Engine::multiply({left.data, left.strip_stride(), Right<Engine>(right, kDepth).data,
                      left.groups, kRows, sums[0], kCols, false});
    asm volatile("" : : "r"(sums) : "memory");
  }
  return 2.0 * kRows * kCols * kDepth * kRepeats;
}

}  // namespace fused_vit::cpu::FUSED_VIT_ISA
