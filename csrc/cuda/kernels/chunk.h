// Kernels move values in chunks of eight, which is 16 bytes of a 16-bit type.
#pragma once

#include <cstring>

#include "cuda/kernels/jobs.h"
#include "cuda/kernels/ptx.h"

#define FUSED_VIT_DEVICE __device__ __forceinline__

namespace fused_vit::cuda {

constexpr int kWarp = 32, kChunk = 8;
constexpr unsigned kAllLanes = 0xffffffff;

struct Chunk {
  float values[kChunk];

  FUSED_VIT_DEVICE float& operator[](int i) { return values[i]; }
  FUSED_VIT_DEVICE float operator[](int i) const { return values[i]; }
};

template <class To, class From>
FUSED_VIT_DEVICE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof to);
  return to;
}

// Two values in one word, the first in the low half.
template <class Half>
FUSED_VIT_DEVICE uint32_t narrow(float first, float second) {
  if constexpr (std::is_same_v<Half, __half>) {
    return bit_cast<uint32_t>(__floats2half2_rn(first, second));
  } else {
    return bit_cast<uint32_t>(__floats2bfloat162_rn(first, second));
  }
}

FUSED_VIT_DEVICE float2 widen(Type type, uint32_t pair) {
  if (type == Type::kFloat16) return __half22float2(bit_cast<__half2>(pair));
  return {bit_cast<float>(pair << 16), bit_cast<float>(pair & 0xffff0000)};
}

// What rounding to bfloat16 missed, as bfloat16.
FUSED_VIT_DEVICE uint32_t narrow_rest(float first, float second, uint32_t high) {
  const float2 rounded = widen(Type::kBfloat16, high);
  return narrow<__nv_bfloat16>(first - rounded.x, second - rounded.y);
}

FUSED_VIT_DEVICE Chunk join_halves(float4 a, float4 b) {
  return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
}
FUSED_VIT_DEVICE float4 half_of(const Chunk& c, int half) {
  return {c[4 * half], c[4 * half + 1], c[4 * half + 2], c[4 * half + 3]};
}

// The chunk at an index that is aligned to 16 bytes.
FUSED_VIT_DEVICE Chunk load_aligned(const void* data, Type type, int64_t index) {
  Chunk chunk;
  if (type == Type::kFloat32 || type == Type::kInt32) {
    const float4* from = reinterpret_cast<const float4*>(static_cast<const float*>(data) + index);
    chunk = join_halves(from[0], from[1]);
    if (type == Type::kFloat32) return chunk;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) chunk[i] = static_cast<float>(bit_cast<int32_t>(chunk[i]));
    return chunk;
  }
  const uint4 raw = *reinterpret_cast<const uint4*>(static_cast<const uint16_t*>(data) + index);
  const uint32_t pairs[] = {raw.x, raw.y, raw.z, raw.w};
#pragma unroll
  for (int i = 0; i < kChunk; i += 2) {
    const float2 pair = widen(type, pairs[i / 2]);
    chunk[i] = pair.x;
    chunk[i + 1] = pair.y;
  }
  return chunk;
}

FUSED_VIT_DEVICE float load_one(const void* data, Type type, int64_t index) {
  if (type == Type::kFloat32) return static_cast<const float*>(data)[index];
  return widen(type, static_cast<const uint16_t*>(data)[index]).x;
}

// The caller's tensors may have any width and alignment. Values past `count` load as zero.
FUSED_VIT_DEVICE Chunk load(const void* data, Type type, int64_t index, int count) {
  const uintptr_t address =
      reinterpret_cast<uintptr_t>(data) + index * (type == Type::kFloat32 ? 4 : 2);
  if (count >= kChunk && address % 16 == 0) return load_aligned(data, type, index);
  Chunk chunk;
#pragma unroll
  for (int i = 0; i < kChunk; ++i) chunk[i] = i < count ? load_one(data, type, index + i) : 0.0f;
  return chunk;
}

FUSED_VIT_DEVICE Chunk load(const float* data, int64_t index, int count) {
  return load(data, Type::kFloat32, index, count);
}

FUSED_VIT_DEVICE void store(float* data, int64_t index, const Chunk& chunk, int count) {
  if (count >= kChunk && (reinterpret_cast<uintptr_t>(data) + index * 4) % 16 == 0) {
    reinterpret_cast<float4*>(data + index)[0] = half_of(chunk, 0);
    reinterpret_cast<float4*>(data + index)[1] = half_of(chunk, 1);
    return;
  }
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    if (i < count) data[index + i] = chunk[i];
  }
}

FUSED_VIT_DEVICE Chunk load(const Matrix& matrix, int64_t row, int column) {
  return load_aligned(matrix.data, matrix.type, row * matrix.stride() + column);
}

// Into a matrix of floating-point type. With Whole, the column is a multiple of a chunk.
template <bool Whole = true>
FUSED_VIT_DEVICE void store(const Matrix& matrix, int64_t row, int column, const Chunk& chunk,
                            int count = kChunk) {
  const int64_t index = row * matrix.stride() + column;
  if (matrix.type == Type::kFloat32)
    return store(static_cast<float*>(matrix.data), index, chunk, count);
  uint32_t high[kChunk / 2];
#pragma unroll
  for (int i = 0; i < kChunk; i += 2) {
    high[i / 2] = matrix.type == Type::kFloat16 ? narrow<__half>(chunk[i], chunk[i + 1])
                                                : narrow<__nv_bfloat16>(chunk[i], chunk[i + 1]);
  }
#pragma unroll 1
  for (int plane = 0; plane < matrix.planes; ++plane) {
    uint32_t pairs[kChunk / 2];
#pragma unroll
    for (int i = 0; i < kChunk; i += 2) {
      pairs[i / 2] = plane == matrix.low_plane ? narrow_rest(chunk[i], chunk[i + 1], high[i / 2])
                                               : high[i / 2];
    }
    uint16_t* to = static_cast<uint16_t*>(matrix.data) + index + plane * matrix.width;
    if constexpr (Whole) {
      *reinterpret_cast<uint4*>(to) = {pairs[0], pairs[1], pairs[2], pairs[3]};
    } else {
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        if (i < count) to[i] = static_cast<uint16_t>(pairs[i / 2] >> i % 2 * 16);
      }
    }
  }
}

// Over each run of Lanes neighbouring lanes, with the result in all of them.
template <int Lanes>
FUSED_VIT_DEVICE float sum_lanes(float value) {
#pragma unroll
  for (int distance = 1; distance < Lanes; distance *= 2)
    value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

template <int Lanes>
FUSED_VIT_DEVICE float max_lanes(float value) {
#pragma unroll
  for (int distance = 1; distance < Lanes; distance *= 2)
    value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, distance));
  return value;
}

}  // namespace fused_vit::cuda
