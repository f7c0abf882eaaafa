// The functions of csrc/cuda/kernels/ptx.h, on the software model.
#pragma once

#include <type_traits>

#include "cuda_fp16.h"

namespace fused_vit::cuda {

using emulation::commit_copies;
using emulation::copy_async;
using emulation::shared_memory;

inline void wait_for_previous_kernel() {}
inline void let_next_kernel_start() {}
inline void prefetch(const void*) {}

inline float exp2_fast(float x) { return x < -126 ? 0 : exp2f(x); }

template <int Pending>
void wait_for_copies() {
  emulation::wait_for_copies(Pending);
}

inline void load_matrices(uint32_t (&r)[4], const void* row) {
  emulation::load_matrices(r, row, false);
}
inline void load_matrices_transposed(uint32_t (&r)[4], const void* row) {
  emulation::load_matrices(r, row, true);
}

template <class Half>
void mma(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  emulation::mma(sums, a, b0, b1, Half::table());
}

template <class Byte>
void mma(int32_t (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  emulation::mma_int8(sums, a, b0, b1);
}

}  // namespace fused_vit::cuda
