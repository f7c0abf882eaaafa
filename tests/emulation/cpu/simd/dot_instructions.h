// AMX and VNNI in software, after Intel's instruction reference.
#pragma once

#include "cpu/simd/vec.h"
#include "fault.h"

namespace fused_vit::cpu::FUSED_VIT_ISA {

#define EMULATED \
  __attribute__((noinline, optimize("O2"), no_sanitize("address", "undefined"))) inline

// Each word of sums gets the dot product of one word of `left` with its own word of `right`.
EMULATED void add_bf16_pairs(void* sums, const void* left, int left_step, const void* right) {
  for (int i = 0; i < 16; ++i) {
    const uint32_t x = static_cast<const uint32_t*>(left)[i * left_step],
                   w = static_cast<const uint32_t*>(right)[i];
    union {
      uint32_t bits[4];
      float values[4];
    } parts{{x << 16, w << 16, x & 0xffff0000, w & 0xffff0000}};
    static_cast<float*>(sums)[i] +=
        parts.values[0] * parts.values[1] + parts.values[2] * parts.values[3];
  }
}

EMULATED void add_byte_quads(void* sums, const void* left, int left_step, const void* right) {
  for (int i = 0; i < 4 * kLanes; ++i) {
    static_cast<uint32_t*>(sums)[i / 4] +=
        static_cast<const uint8_t*>(left)[i / 4 * 4 * left_step + i % 4] *
        static_cast<const int8_t*>(right)[i];
  }
}

inline void dot_bytes(Vec& sums, const Vec& left, const Vec& right) {
  add_byte_quads(&sums, &left, 1, &right);
}

EMULATED void dot_shorts(Vec& sums, const Vec& left, const Vec& right) {
  for (int i = 0; i < 2 * kLanes; ++i) {
    reinterpret_cast<uint32_t*>(&sums)[i / 2] +=
        reinterpret_cast<const int16_t*>(&left)[i] * reinterpret_cast<const int16_t*>(&right)[i];
  }
}

EMULATED Vec low_bytes(const Vec& a, const Vec& b) {
  Vec bytes;
  for (int i = 0; i < 4 * kLanes; ++i) {
    const int value = reinterpret_cast<const int16_t*>(i < 2 * kLanes ? &a : &b)[i % (2 * kLanes)];
    reinterpret_cast<uint8_t*>(&bytes)[i] = value < 0 ? 0 : value > 255 ? 255 : value;
  }
  return bytes;
}

#if defined(FUSED_VIT_TILES)
using Halves = uint16_t __attribute__((vector_size(32)));

EMULATED Halves narrow_to_bf16(const Vec& x) {
  Halves halves;
  for (int i = 0; i < 16; ++i) {
    const uint32_t bits = reinterpret_cast<const uint32_t*>(&x)[i];
    halves[i] = x[i] != x[i] ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
  return halves;
}

EMULATED Bits zero_extend(const Halves& x) { return __builtin_convertvector(x, Bits); }

struct TileUnit {
  bool configured = false;
  uint32_t tiles[8][16][16];
};
inline thread_local TileUnit tile_unit;

inline auto& tile(int number) {
  emulation::require(tile_unit.configured, "a tile was used without a configuration");
  return tile_unit.tiles[number];
}

inline void tile_configure(const void* config) {
  uint8_t expected[64] = {1};  // palette; from byte 16, row bytes as uint16; from byte 48, rows
  for (int i = 0; i < 8; ++i) {
    expected[16 + 2 * i] = 64;
    expected[48 + i] = 16;
  }
  emulation::require(std::memcmp(config, expected, 64) == 0, "only eight full tiles are modelled");
  tile_unit = {true, {}};
}

inline void tile_release() { tile_unit.configured = false; }

template <int Tile>
void tile_zero() {
  std::memset(tile(Tile), 0, sizeof tile(Tile));
}

template <int Tile>
void tile_load(const void* from, int64_t stride) {
  for (int row = 0; row < 16; ++row)
    std::memcpy(tile(Tile)[row], static_cast<const char*>(from) + row * stride, 64);
}

template <int Tile>
void tile_stream(const void* from, int64_t stride) {
  tile_load<Tile>(from, stride);
}

template <int Tile>
void tile_store(void* to, int64_t stride) {
  for (int row = 0; row < 16; ++row)
    std::memcpy(static_cast<char*>(to) + row * stride, tile(Tile)[row], 64);
}

template <int Sums, int Left, int Right>
void tile_dot(decltype(add_bf16_pairs) add) {
  static_assert(Sums != Left && Sums != Right && Left != Right);
  auto &sums = tile(Sums), &left = tile(Left), &right = tile(Right);
  const int steps = emulation::injected_error() == 1 ? 256 : 255;  // a faulty unit drops the last
  for (int i = 0; i < steps; ++i) add(sums[i / 16], &left[i / 16][i % 16], 0, right[i % 16]);
}

template <int Sums, int Left, int Right>
void tile_dot_bf16() {
  tile_dot<Sums, Left, Right>(add_bf16_pairs);
}

template <int Sums, int Left, int Right>
void tile_dot_bytes() {
  tile_dot<Sums, Left, Right>(add_byte_quads);
}
#endif

}  // namespace fused_vit::cpu::FUSED_VIT_ISA
