// 16-bit fixed point, which vector units multiply twice as fast as float32. It stands in for
// bfloat16, and takes quantised weights.
//
// Sums may wrap around on the way, as long as the true product fits an int32. By Cauchy-Schwarz it
// does if each row's and column's codes have a Euclidean length under 2^15.5.
#pragma once

#include "cpu/engines/fma.h"
#include "cpu/engines/paired_products.h"
#include "cpu/engines/scaling.h"

namespace fused_vit::cpu::FUSED_VIT_ISA {

template <int TileRows, int TileVecs>
struct Int16Format : RegisterTile<int16_t, TileRows, TileVecs> {
  static constexpr int kGroup = 32, kZeroPoint = 0;
  static constexpr bool kInteger = true, kFastActivations = true;
  static constexpr float kLargestCode = 16383;  // so that two can be added

  static FUSED_VIT_INLINE Vec unit_for(const Extent& extent, int depth) {
    const float root_depth = __builtin_sqrtf(static_cast<float>(depth));
    // Both are upper bounds, even where squares underflow or overflow.
    const Vec length =
        at_most(square_root(extent.squares + depth * 0x1p-126f), extent.peak * root_depth);
    const float longest = 46300 - root_depth;  // rounding and dither add up to 1 to each code
    return integer_unit(at_least(extent.peak * (1 / kLargestCode), length * (1 / longest)), extent);
  }

  // Added to softmax weights k and up of a group before they are rounded, after multiplying by the
  // row's largest weight. The offsets spread evenly over one unit, so rounding keeps the weights'
  // sum on average. Without them, many small weights beside one large one would all round to 0.
  static FUSED_VIT_INLINE Vec dither(int k) {
    const auto offset = [=](int lane) { return ((k + lane) * 13 % kGroup + 0.5f) / kGroup - 0.5f; };
    return tabulate(offset, Lanes{}) * (1 / kLargestCode);
  }

  static FUSED_VIT_INLINE Vec encode(const float* values, Vec factor) {
    return low_halves(round_to_low_bits(load(values) * factor),
                      round_to_low_bits(load(values + kLanes) * factor));
  }

  FUSED_VIT_INLINE void store_right(int16_t* group, int k, int column, Vec even, Vec odd) const {
    const Bits pairs = (round_to_low_bits(even) & 0xffff) | round_to_low_bits(odd) << 16;
    std::memcpy(group + k * TileVecs * kLanes + 2 * column, &pairs, sizeof pairs);
  }

  static FUSED_VIT_INLINE void dot(Vec& sums, Vec left, Vec right) {
#if FUSED_VIT_LANES == 16 && defined(__AVX512BW__)
    const auto pairs = _mm512_madd_epi16(bit_cast<__m512i>(left), bit_cast<__m512i>(right));
#elif FUSED_VIT_LANES == 8 && defined(__AVX2__)
    const auto pairs = _mm256_madd_epi16(bit_cast<__m256i>(left), bit_cast<__m256i>(right));
#elif FUSED_VIT_LANES == 4 && defined(__SSE2__)
    const auto pairs = _mm_madd_epi16(bit_cast<__m128i>(left), bit_cast<__m128i>(right));
#else
    const auto even = [](Vec v) { return bit_cast<Ints>(bit_cast<Bits>(v) << 16) >> 16; };
    const auto odd = [](Vec v) { return bit_cast<Ints>(v) >> 16; };
    const Ints pairs = even(left) * even(right) + odd(left) * odd(right);
#endif
#if defined(__AVX2__)  // left to itself the compiler regroups the sums, and adds a move to each
    asm volatile("vpaddd %1, %0, %0" : "+v"(sums) : "v"(pairs));
#else
    sums = add_integers(sums, bit_cast<Vec>(pairs));
#endif
  }
};

// For PairedProducts, which is exact on integers. A step is a word of two codes.
template <class Format, int Period>
struct Int16Pairs : Format {
  using Format::dot;

  static constexpr int pair_sign(int word) {
    return word % Period == 0 && word + 1 < kWordsPerGroup<Format>;
  }

  using Scalar = Vec;
  static FUSED_VIT_INLINE Scalar scalar(const float& word) { return splat_word(&word); }
  static FUSED_VIT_INLINE void add_step(Vec& sum, Vec w, Scalar x) { dot(sum, w, x); }

  template <int>
  static FUSED_VIT_INLINE void add_pair(Vec& sum, Vec w1, Scalar x0, Vec w0, Scalar x1) {
    dot(sum, add_shorts(w1, x0), add_shorts(w0, x1));
  }

  static FUSED_VIT_INLINE void add_correction(Vec& correction, Vec signs, Vec first, Vec second) {
    dot(correction, signs != 0.0f ? first : Vec{}, second);
  }
};

// Without VNNI a pair takes as many instructions as two steps, but only one needs a multiplier.
// SSE2 would spend that gain on copies, since its instructions overwrite an operand.
#if FUSED_VIT_LANES >= 8
using Int16Products = PairedProducts<Int16Pairs<Int16Format<kLanes / 2, 2>, 2>>;
#else
using Int16Products = OuterProducts<Int16Format<FmaShape::kTileRows, FmaShape::kTileVecs>>;
#endif

struct Int16Engine : Int16Products {
#if defined(__SSE2__)
  Int16Engine for_attention() const { return {}; }
#else
  FmaEngine for_attention() const { return {}; }
#endif
};

}  // namespace fused_vit::cpu::FUSED_VIT_ISA
