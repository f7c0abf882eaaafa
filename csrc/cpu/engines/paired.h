// Paired float32 products. The two forms of a pair alternate, so that the correction stays small
// when all of a row has one sign.
//
// x + w loses the smaller of the two unless they are of a size. So each row and each column is
// first scaled by a power of two, which is exact, to a mean square near 1.
#pragma once

#include "cpu/engines/fma.h"
#include "cpu/engines/paired_products.h"
#include "cpu/engines/scaling.h"

namespace fused_vit::cpu::FUSED_VIT_ISA {

// On AVX2, 8 sums, 4 weights, 2 activations and 2 temporaries fill the 16 registers. On AVX-512,
// 16 sums are enough to hide the latency, and 197 rows waste less on strips of 8 than of 12.
struct PairedFloatFormat : FloatFormat<kLanes == 16 ? 8 : 4, 2> {
  static constexpr int pair_sign(int k) {
    constexpr int kPeriod = kLanes == 16 ? 3 : 4;
    return k % kPeriod != 0 || k + 1 == kGroup ? 0 : k / kPeriod % 2 ? -1 : +1;
  }

  // The power of two nearest the root mean square.
  static FUSED_VIT_INLINE Vec unit_for(const Extent& extent, int depth) {
    const Vec mean = at_least(extent.squares / static_cast<float>(depth), splat(0x1p-126f));
    return bit_cast<Vec>(((bit_cast<Bits>(mean) >> 23 & 0xff) + 128) / 2 << 23);
  }

  FUSED_VIT_INLINE Vec encode(const float* values, Vec factor) const {
    return round_to(precision, load(values)) * factor;
  }

  static FUSED_VIT_INLINE void add_correction(Vec& correction, Vec signs, Vec first, Vec second) {
    correction += signs * first * second;
  }

  // sum += w * x, and sum += Sign * (w1 + Sign * x0) * (w0 + Sign * x1). The loop fills every
  // dispatch slot, and left to itself the compiler reorders it and adds register moves.
#if defined(__AVX512F__)
  // A 512-bit broadcast into a register takes an adder's turn; one inside an instruction is free.
  using Scalar = const float&;
  static FUSED_VIT_INLINE Scalar scalar(const float& x) { return x; }
#define FUSED_VIT_WITH_SCALAR(op) op " %2%{1to16%}, %1, %0"
#define FUSED_VIT_SCALAR "m"
#else
  using Scalar = Vec;
  static FUSED_VIT_INLINE Scalar scalar(float x) { return splat(x); }
#define FUSED_VIT_WITH_SCALAR(op) op " %2, %1, %0"
#define FUSED_VIT_SCALAR "v"
#endif

#if defined(__FMA__)
  static FUSED_VIT_INLINE void add_step(Vec& sum, Vec w, Scalar x) {
    asm volatile(FUSED_VIT_WITH_SCALAR("vfmadd231ps") : "+v"(sum) : "v"(w), FUSED_VIT_SCALAR(x));
  }

  template <int Sign>
  static FUSED_VIT_INLINE void add_pair(Vec& sum, Vec w1, Scalar x0, Vec w0, Scalar x1) {
    Vec a, b;
    if constexpr (Sign > 0) {
      asm volatile(FUSED_VIT_WITH_SCALAR("vaddps") : "=v"(a) : "v"(w1), FUSED_VIT_SCALAR(x0));
      asm volatile(FUSED_VIT_WITH_SCALAR("vaddps") : "=v"(b) : "v"(w0), FUSED_VIT_SCALAR(x1));
      asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    } else {
      asm volatile(FUSED_VIT_WITH_SCALAR("vsubps") : "=v"(a) : "v"(w1), FUSED_VIT_SCALAR(x0));
      asm volatile(FUSED_VIT_WITH_SCALAR("vsubps") : "=v"(b) : "v"(w0), FUSED_VIT_SCALAR(x1));
      asm volatile("vfnmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    }
  }
#else
  static FUSED_VIT_INLINE void add_step(Vec& sum, Vec w, Scalar x) { sum += w * x; }

  template <int Sign>
  static FUSED_VIT_INLINE void add_pair(Vec& sum, Vec w1, Scalar x0, Vec w0, Scalar x1) {
    constexpr float kSign = Sign;
    sum += kSign * (w1 + kSign * x0) * (w0 + kSign * x1);
  }
#endif
};

struct PairedEngine : PairedProducts<PairedFloatFormat> {
  const PairedEngine& for_attention() const { return *this; }
};

}  // namespace fused_vit::cpu::FUSED_VIT_ISA
