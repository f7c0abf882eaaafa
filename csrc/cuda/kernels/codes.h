// Weight-only codes, widened to float16.
#pragma once

#include "cuda/kernels/chunk.h"

namespace fused_vit::cuda {

// float16 counts in ones from 1024, whose bits are these. So a code that is put in the low bits
// gives 1024 + code, with no conversion.
constexpr uint32_t kTwice1024 = 0x64006400;

FUSED_VIT_DEVICE __half2 minus(uint32_t pair, uint32_t other) {
  return __hsub2(bit_cast<__half2>(pair), bit_cast<__half2>(other));
}

// Eight codes of 8 bits, as four pairs.
FUSED_VIT_DEVICE void widen_codes(uint2 codes, uint32_t (&pairs)[4]) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t plus_128 = (i < 2 ? codes.x : codes.y) ^ 0x80808080;
    const uint32_t pair = __byte_perm(plus_128, kTwice1024, i % 2 == 0 ? 0x5150 : 0x5352);
    pairs[i] = bit_cast<uint32_t>(minus(pair, kTwice1024 + 0x00800080));
  }
}

// Eight of 4 bits, in nibble_position order. `line` is their group's slope and offset, in bfloat16.
FUSED_VIT_DEVICE void widen_codes(uint32_t codes, uint32_t line, uint32_t (&pairs)[4]) {
  const float2 terms = widen(Type::kBfloat16, line);
  const __half2 slope = __floats2half2_rn(terms.x, terms.x);
  const __half2 offset = __floats2half2_rn(terms.y, terms.y);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const __half2 pair = minus((codes >> 4 * i & 0x000f000f) | kTwice1024, kTwice1024);
    pairs[i] = bit_cast<uint32_t>(__hfma2(pair, slope, offset));
  }
}

}  // namespace fused_vit::cuda
