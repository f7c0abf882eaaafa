// int8 products on the vector unit, and the operand format that AMX shares.
#pragma once

#include "cpu/register_tile.h"

#if defined(FUSED_VIT_DOTS)
#include "cpu/dot_instructions.h"
#elif defined(__AVX2__)
#include <immintrin.h>
#endif

namespace fused_vit::cpu::FUSED_VIT_TIER {

template <class Shape, class AttentionEngine>
struct Int8Format : Shape {
  static constexpr int kGroup = 64, kWeightBits = 8;

  AttentionEngine for_attention() const { return {}; }

  // `v` is within -127..127. Adding 1.5 * 2^23 rounds it, and leaves the integer in the low bits.
  FUSED_VIT_INLINE void store_left(uint8_t* at, Vec v) const {
    using Bytes = uint8_t __attribute__((vector_size(kLanes)));
    const Bytes bytes =
        __builtin_convertvector(bit_cast<Bits>(v + (0x1.8p23f + kZeroPoint)), Bytes);
    std::memcpy(at, &bytes, sizeof bytes);
  }

#if defined(FUSED_VIT_DOTS)
  static constexpr int kZeroPoint = 128;  // the instructions take unsigned activations

  static FUSED_VIT_INLINE void dot(Vec& sums, Vec left, Vec right) { dot_bytes(sums, left, right); }
#else
  static constexpr int kZeroPoint = 0;

  // Without -128 on either side, two products always fit in 16 bits.
  static FUSED_VIT_INLINE void dot(Vec& sums, Vec left, Vec right) {
#if defined(__AVX2__)
    const __m256i x = bit_cast<__m256i>(left);
    const __m256i pairs =
        _mm256_maddubs_epi16(_mm256_abs_epi8(x), _mm256_sign_epi8(bit_cast<__m256i>(right), x));
    const Bits quads = bit_cast<Bits>(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
#else
    using Shorts = int16_t __attribute__((vector_size(sizeof(Vec))));
    using Halves = uint16_t __attribute__((vector_size(sizeof(Vec))));
    const auto even = [](Vec v) { return bit_cast<Shorts>(bit_cast<Halves>(v) << 8) >> 8; };
    const auto odd = [](Vec v) { return bit_cast<Shorts>(v) >> 8; };
    const Bits pairs = bit_cast<Bits>(bit_cast<Halves>(even(left) * even(right)) +
                                      bit_cast<Halves>(odd(left) * odd(right)));
    const Bits quads =
        bit_cast<Bits>((bit_cast<Ints>(pairs << 16) >> 16) + (bit_cast<Ints>(pairs) >> 16));
#endif
    sums = bit_cast<Vec>(bit_cast<Bits>(sums) + quads);
  }
#endif
};

// Without a dot instruction, the temporaries leave room for 8 sums.
template <class AttentionEngine>
using Int8Engine =
    OuterProducts<Int8Format<RegisterTile<uint8_t, kLanes == 16 ? 12 : 4, 2>, AttentionEngine>>;

}  // namespace fused_vit::cpu::FUSED_VIT_TIER
