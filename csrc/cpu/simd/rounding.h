// Rounds floats to the values that a narrower type can hold, to nearest even.
#pragma once

#include "cpu/simd/vec.h"
#include "quant/precision.h"

namespace fused_vit::cpu::FUSED_VIT_ISA {

FUSED_VIT_INLINE Vec round_to_bf16(Vec x) {
  const Bits bits = bit_cast<Bits>(x);
  const Vec rounded = bit_cast<Vec>((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000);
  return x == x ? rounded : x;
}

FUSED_VIT_INLINE Vec round_to_fp16(Vec x) {
  // Adding 1.5 * 2^13 times x's power of two pushes all but 11 bits out of the significand.
  const Vec power = at_least(bit_cast<Vec>(bit_cast<Bits>(x) & 0x7f800000), splat(0x1p-14f));
  const Vec rounder = power * 0x1.8p13f;
  return magnitude(x) >= 65520.0f ? x * __builtin_inff() : (x + rounder) - rounder;
}

FUSED_VIT_INLINE Vec round_to(Precision precision, Vec x) {
  if (__builtin_expect(precision == Precision::kFp32, 1)) return x;
  if (precision == Precision::kFp16) return round_to_fp16(x);
  const Vec high = round_to_bf16(x);
  return precision == Precision::kBf16 ? high : high + round_to_bf16(x - high);
}

}  // namespace fused_vit::cpu::FUSED_VIT_ISA
