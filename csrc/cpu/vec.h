// One SIMD register of floats, in the compiler's vector extensions: the same source becomes SSE2,
// NEON, AVX2 or AVX-512.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#define FUSED_VIT_INLINE inline __attribute__((always_inline))

namespace fused_vit::cpu::FUSED_VIT_TIER {

constexpr int kLanes = FUSED_VIT_LANES;
using Lanes = std::make_integer_sequence<int, kLanes>;

using Vec = float __attribute__((vector_size(kLanes * 4)));
using Ints = int32_t __attribute__((vector_size(kLanes * 4)));
using Bits = uint32_t __attribute__((vector_size(kLanes * 4)));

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

FUSED_VIT_INLINE Vec load(const float* from) {
  Vec v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

FUSED_VIT_INLINE void store(float* to, Vec v) {
  using Unaligned = float __attribute__((vector_size(kLanes * 4), aligned(4)));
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

// A NaN in `x` stays.
FUSED_VIT_INLINE Vec at_least(Vec x, Vec low) { return low > x ? low : x; }
FUSED_VIT_INLINE Vec at_most(Vec x, Vec high) { return high < x ? high : x; }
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

// The vector whose lane i holds value_of(i), worked out at compile time.
template <class ValueOf, int... Lane>
FUSED_VIT_INLINE Vec tabulate(ValueOf value_of, std::integer_sequence<int, Lane...>) {
  return Vec{value_of(Lane)...};
}

// The sum, or the largest, of all lanes, in every lane.
template <int Distance = kLanes / 2>
FUSED_VIT_INLINE Vec sum_lanes(Vec v) {
  v += swap_lanes<Distance>(v, Lanes{});
  if constexpr (Distance > 1) return sum_lanes<Distance / 2>(v);
  return v;
}

template <int Distance = kLanes / 2>
FUSED_VIT_INLINE Vec max_lanes(Vec v) {
  v = at_least(v, swap_lanes<Distance>(v, Lanes{}));
  if constexpr (Distance > 1) return max_lanes<Distance / 2>(v);
  return v;
}

// Swaps the two off-diagonal blocks of each square of 2 * Block rows.
template <int Block, int... Lane>
FUSED_VIT_INLINE void swap_blocks(Vec* rows, std::integer_sequence<int, Lane...>) {
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) {
    if (i & Block) continue;
    const Vec a = rows[i], b = rows[i + Block];
    rows[i] = shuffle<(Lane & Block ? kLanes + Lane - Block : Lane)...>(a, b);
    rows[i + Block] = shuffle<(Lane & Block ? kLanes + Lane : Lane + Block)...>(a, b);
  }
}

template <int Block = kLanes / 2>
FUSED_VIT_INLINE void transpose(Vec* rows) {
  swap_blocks<Block>(rows, Lanes{});
  if constexpr (Block > 1) transpose<Block / 2>(rows);
}

}  // namespace fused_vit::cpu::FUSED_VIT_TIER
