// One SIMD register of floats, in the compiler's vector extensions: the same source becomes SSE2,
// NEON, AVX2 or AVX-512.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#if defined(__SSE2__)
#include <immintrin.h>
#endif

#define FUSED_VIT_INLINE inline __attribute__((always_inline))

namespace fused_vit::cpu::FUSED_VIT_ISA {

constexpr int kLanes = FUSED_VIT_LANES;
using Lanes = std::make_integer_sequence<int, kLanes>;

using Vec = float __attribute__((vector_size(kLanes * 4)));
using Ints = int32_t __attribute__((vector_size(kLanes * 4)));
using Bits = uint32_t __attribute__((vector_size(kLanes * 4)));
using Shorts = int16_t __attribute__((vector_size(kLanes * 4)));

template <class To, class From>
FUSED_VIT_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

FUSED_VIT_INLINE Vec splat(float value) { return value - Vec{}; }

// Any 32 bits, in every lane.
FUSED_VIT_INLINE Vec splat_word(const void* from) {
  uint32_t word;
  std::memcpy(&word, from, sizeof word);
  return bit_cast<Vec>(word + Bits{});
}

// Adding 1.5 * 2^23 rounds to the nearest integer, and leaves that in the low bits.
FUSED_VIT_INLINE Bits round_to_low_bits(Vec v, float offset = 0) {
  return bit_cast<Bits>(v + (0x1.8p23f + offset));
}

FUSED_VIT_INLINE Vec to_floats(Ints values) { return __builtin_convertvector(values, Vec); }

FUSED_VIT_INLINE Vec add_floats(Vec a, Vec b) { return a + b; }
// On the bits, as 32-bit or 16-bit integers that wrap around.
FUSED_VIT_INLINE Vec add_integers(Vec a, Vec b) {
  return bit_cast<Vec>(bit_cast<Bits>(a) + bit_cast<Bits>(b));
}
FUSED_VIT_INLINE Vec add_shorts(Vec a, Vec b) {
  using Words = uint16_t __attribute__((vector_size(kLanes * 4)));
  return bit_cast<Vec>(bit_cast<Words>(a) + bit_cast<Words>(b));
}

FUSED_VIT_INLINE Vec load(const float* from) {
  Vec v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

FUSED_VIT_INLINE void store(float* to, Vec v) {
  // In a `using`, Clang would drop the alignment.
  typedef float Unaligned __attribute__((vector_size(kLanes * 4), aligned(4)));
  *reinterpret_cast<Unaligned*>(to) = v;
}

// The first `count` lanes, for any count. The other lanes load as zero and are not stored.
FUSED_VIT_INLINE Vec load(const float* from, int count) {
  if (__builtin_expect(count >= kLanes, 1)) return load(from);
  float lanes[kLanes] = {};
  for (int i = 0; i < count; ++i) lanes[i] = from[i];
  return load(lanes);
}

FUSED_VIT_INLINE void store(float* to, Vec v, int count) {
  if (__builtin_expect(count >= kLanes, 1)) return store(to, v);
  float lanes[kLanes];
  store(lanes, v);
  for (int i = 0; i < count; ++i) to[i] = lanes[i];
}

// A NaN in `x` stays. Against a constant, GCC would spend a comparison and a blend on each.
#if FUSED_VIT_LANES == 16 && defined(__AVX512F__)
FUSED_VIT_INLINE Vec at_least(Vec x, Vec low) { return _mm512_maskz_max_ps(0xffff, low, x); }
FUSED_VIT_INLINE Vec at_most(Vec x, Vec high) { return _mm512_maskz_min_ps(0xffff, high, x); }
FUSED_VIT_INLINE Vec square_root(Vec x) { return _mm512_maskz_sqrt_ps(0xffff, x); }
#elif FUSED_VIT_LANES == 8 && defined(__AVX2__)
FUSED_VIT_INLINE Vec at_least(Vec x, Vec low) { return _mm256_max_ps(low, x); }
FUSED_VIT_INLINE Vec at_most(Vec x, Vec high) { return _mm256_min_ps(high, x); }
FUSED_VIT_INLINE Vec square_root(Vec x) { return _mm256_sqrt_ps(x); }
#else
FUSED_VIT_INLINE Vec at_least(Vec x, Vec low) { return low > x ? low : x; }
FUSED_VIT_INLINE Vec at_most(Vec x, Vec high) { return high < x ? high : x; }
FUSED_VIT_INLINE Vec square_root(Vec x) {
  for (int i = 0; i < kLanes; ++i) x[i] = __builtin_sqrtf(x[i]);
  return x;
}
#endif

FUSED_VIT_INLINE Vec magnitude(Vec x) { return bit_cast<Vec>(bit_cast<Bits>(x) & 0x7fffffff); }

template <int... Lane>
FUSED_VIT_INLINE Vec keep_first(Vec v, int count, float rest, std::integer_sequence<int, Lane...>) {
  return Ints{Lane...} < count ? v : splat(rest);
}
FUSED_VIT_INLINE Vec keep_first(Vec v, int count, float rest) {
  return keep_first(v, count, rest, Lanes{});
}

// Lanes of a, then of b, are numbered from 0.
template <int... Index>
FUSED_VIT_INLINE Vec shuffle(Vec a, Vec b) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Index...);
#else
  return __builtin_shuffle(a, b, Ints{Index...});
#endif
}

template <int Distance, int... Lane>
FUSED_VIT_INLINE Vec swap_lanes(Vec v, std::integer_sequence<int, Lane...>) {
  return shuffle<(Lane ^ Distance)...>(v, v);
}

template <int... Lane>
FUSED_VIT_INLINE Vec next_lanes(Vec v, std::integer_sequence<int, Lane...>) {
  return shuffle<(Lane + 1) % kLanes...>(v, v);
}
FUSED_VIT_INLINE Vec next_lanes(Vec v) { return next_lanes(v, Lanes{}); }

// The low 16 bits of each lane of a, then of b.
template <int... Half>
FUSED_VIT_INLINE Vec low_halves(Bits a, Bits b, std::integer_sequence<int, Half...>) {
  const Shorts x = bit_cast<Shorts>(a), y = bit_cast<Shorts>(b);
#if defined(__clang__)
  return bit_cast<Vec>(__builtin_shufflevector(x, y, 2 * Half...));
#else
  return bit_cast<Vec>(__builtin_shuffle(x, y, Shorts{2 * Half...}));
#endif
}
FUSED_VIT_INLINE Vec low_halves(Bits a, Bits b) {
  return low_halves(a, b, std::make_integer_sequence<int, 2 * kLanes>{});
}

// The vector whose lane i holds value_of(i), worked out at compile time.
template <class ValueOf, int... Lane>
FUSED_VIT_INLINE Vec tabulate(ValueOf value_of, std::integer_sequence<int, Lane...>) {
  return Vec{value_of(Lane)...};
}

// The sum of all lanes, in every lane.
template <int Distance = kLanes / 2>
FUSED_VIT_INLINE Vec sum_lanes(Vec v) {
  v += swap_lanes<Distance>(v, Lanes{});
  if constexpr (Distance > 1) return sum_lanes<Distance / 2>(v);
  return v;
}

// Swaps the two off-diagonal blocks of the square of a and b, in each run of 2 * Block lanes.
template <int Block, int... Lane>
FUSED_VIT_INLINE void swap_blocks(Vec& a, Vec& b, std::integer_sequence<int, Lane...>) {
  const Vec first = shuffle<(Lane & Block ? kLanes + Lane - Block : Lane)...>(a, b);
  b = shuffle<(Lane & Block ? kLanes + Lane : Lane + Block)...>(a, b);
  a = first;
}

template <int Block = kLanes / 2>
FUSED_VIT_INLINE void transpose(Vec* rows) {
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) {
    if (!(i & Block)) swap_blocks<Block>(rows[i], rows[i + Block], Lanes{});
  }
  if constexpr (Block > 1) transpose<Block / 2>(rows);
}

// Lane i is all lanes of row(i), combined. Lanes from `rows` on are 0.
template <int First = 0, int Count = kLanes, class Row, class Combine>
FUSED_VIT_INLINE Vec fold_rows(int rows, Row row, Combine combine) {
  if (First >= rows) return Vec{};
  if constexpr (Count == 1) {
    return row(First);
  } else {
    Vec a = fold_rows<First, Count / 2>(rows, row, combine);
    Vec b = fold_rows<First + Count / 2, Count / 2>(rows, row, combine);
    swap_blocks<Count / 2>(a, b, Lanes{});
    return combine(a, b);
  }
}

}  // namespace fused_vit::cpu::FUSED_VIT_ISA
