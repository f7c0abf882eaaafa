// Results leave a warp in slabs of 16 rows by 32 columns: from registers into shared memory, in
// TMA's swizzle, and from there by one copy.
#pragma once

#include "cuda/hopper/wgmma.h"

namespace fused_vit::cuda::hopper {

constexpr int kSlabColumns = 32, kSlabValues = kWarpRows * kSlabColumns / kWarp;  // of a lane
constexpr int kHalfSlabBytes = kWarpRows * kSlabColumns * 2, kFloatSlabBytes = 2 * kHalfSlabBytes;

// Rows of 128 bytes, whose 16-byte pieces are swizzled by row % 8.
FUSED_VIT_DEVICE void write_float_slab(char* slab, const float* values) {
  const int lane = threadIdx.x % kWarp;
#pragma unroll
  for (int i = 0; i < kSlabValues; i += 2) {
    const int row = i / 2 % 2 * 8 + lane / 4, piece = i / 4 * 2 + lane % 4 / 2;
    *reinterpret_cast<float2*>(slab + row * 128 + (piece ^ lane / 4) * 16 + lane % 2 * 8) = {
        values[i], values[i + 1]};
  }
}

// Rows of 64 bytes, whose pieces are swizzled by row / 2 % 4. `round` makes one word of two values.
template <class Round>
FUSED_VIT_DEVICE void write_half_slab(char* slab, const float* values, Round round) {
  const int row = threadIdx.x % kWarpRows;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float* v = values + 8 * half;
    const int piece = 2 * half + threadIdx.x % kWarp / kWarpRows;
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                     shared_address(slab + row * 64 + (piece ^ row / 2 % 4) * 16)),
                 "r"(round(v[0], v[1])), "r"(round(v[2], v[3])), "r"(round(v[4], v[5])),
                 "r"(round(v[6], v[7]))
                 : "memory");
  }
}

template <class Half>
FUSED_VIT_DEVICE void write_half_slab(char* slab, const float* values) {
  write_half_slab(slab, values, [](float x, float y) { return narrow<Half>(x, y); });
}

}  // namespace fused_vit::cuda::hopper
