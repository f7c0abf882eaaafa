// Weight-only codes, widened to float16.
#pragma once

#include "cuda/kernels/chunk.h"

namespace fused_vit::cuda {

// Eight codes of 8 bits, as four pairs.
FUSED_VIT_DEVICE void widen_codes(uint2 codes, uint32_t (&pairs)[4]) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t pair = (i < 2 ? codes.x : codes.y) >> i % 2 * 16;
    pairs[i] = narrow<__half>(static_cast<int8_t>(pair), static_cast<int8_t>(pair >> 8));
  }
}

// Eight of 4 bits. `line` is their group's slope and offset, in bfloat16.
FUSED_VIT_DEVICE void widen_codes(uint32_t codes, uint32_t line, uint32_t (&pairs)[4]) {
  const float2 terms = widen(Type::kBfloat16, line);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    pairs[i] = narrow<__half>((codes >> 8 * i & 15) * terms.x + terms.y,
                              (codes >> (8 * i + 4) & 15) * terms.x + terms.y);
  }
}

}  // namespace fused_vit::cuda
