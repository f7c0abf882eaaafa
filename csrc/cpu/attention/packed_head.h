// One head's keys and values, as the right operands of attention's two products.
#pragma once

#include <algorithm>

#include "cpu/engines/scaling.h"
#include "cpu/kernels.h"

namespace fused_vit::cpu::FUSED_VIT_ISA {

// Memory: [each padded column's correction][its scale][the engine's Right]
template <class Engine>
struct ScaledRight {
  static constexpr size_t bytes(int depth, int columns) {
    return 2 * sizeof(float) * padded(columns) + Right<Engine>::bytes(depth, columns);
  }

  ScaledRight(char* memory, int depth, int columns)
      : correction(reinterpret_cast<float*>(memory)),
        scale(correction + padded(columns)),
        matrix(scale + padded(columns), depth) {}

  // kLanes columns, from value_at(k), which is zero in the padding.
  template <class ValueAt>
  FUSED_VIT_INLINE void fill(const Engine engine, int column, ValueAt value_at) const {
    const Right<Engine> to = matrix;
    Vec unit = splat(1);
    if constexpr (kScaled<Engine>) {
      Extent extent{};
      for (int k = 0; k < to.padded_depth(); k += 4)
        extent.add({value_at(k), value_at(k + 1), value_at(k + 2), value_at(k + 3)});
      unit = Engine::unit_for(extent, to.padded_depth());
    }
    const Vec inverse_unit = 1.0f / unit;
    for (int k = 0; k < to.padded_depth(); k += 2)
      to.store(engine, k, column, value_at(k) * inverse_unit, value_at(k + 1) * inverse_unit);
    if constexpr (kScaled<Engine>) {
      store(correction + column, to.correction(column));
      store(scale + column, unit);
    }
  }

  // The true product at kLanes columns, from the engine's sums.
  FUSED_VIT_INLINE Vec product(const float* sums, const RowScale& row, int column) const {
    if constexpr (!kScaled<Engine>) return load(sums);
    return unscale_row<Engine>(load(sums), row, correction + column) * load(scale + column);
  }

  float* const correction;
  float* const scale;
  const Right<Engine> matrix;

 private:
  static constexpr int padded(int columns) { return kScaled<Engine> ? round_up(columns, 32) : 0; }
};

// Keys come in chunks: [chunk][keys as [channel][key] | values as [key][channel]].
template <class Engine>
class PackedHead {
 public:
  static constexpr int kChunkKeys = 288;  // takes 257 tokens at once, and divides by every tile

  static size_t bytes(int keys, int head_size) {
    return ceil_div(keys, kChunkKeys) * chunk_bytes(std::min(keys, kChunkKeys), head_size);
  }

  PackedHead(char* memory, int keys, int head_size)
      : memory_(memory), keys_(keys), head_size_(head_size) {}

  int count(int first_key) const { return std::min(kChunkKeys, keys_ - first_key); }

  ScaledRight<Engine> keys(int first_key) const {
    return {chunk(first_key), head_size_, count(first_key)};
  }
  ScaledRight<Engine> values(int first_key) const {
    return {chunk(first_key) + ScaledRight<Engine>::bytes(head_size_, count(first_key)),
            count(first_key), head_size_};
  }

  void pack(const Engine& engine, const float* k, const float* v, int64_t stride) const {
    for (int key = 0; key < keys_; key += kChunkKeys) {
      pack_keys(engine, {k + key * stride, stride, count(key), head_size_}, keys(key));
      pack_values(engine, {v + key * stride, stride, count(key), head_size_}, values(key));
    }
  }

 private:
  // Zero beyond its keys and channels.
  struct Source {
    FUSED_VIT_INLINE Vec at(int key, int channel) const {
      return key < keys ? load(data + key * stride + channel, channels - channel) : Vec{};
    }

    // Rows are too far apart for the processor to follow, and often in another core's cache.
    FUSED_VIT_INLINE void prefetch(int first_key, int count) const {
      for (int key = first_key; key < std::min(keys, first_key + count); ++key) {
        for (int channel = 0; channel < channels; channel += kCacheLine / sizeof(float))
          __builtin_prefetch(data + key * stride + channel);
      }
    }

    const float* data;
    int64_t stride;
    int keys, channels;
  };

  static size_t chunk_bytes(int keys, int head_size) {
    return ScaledRight<Engine>::bytes(head_size, keys) +
           ScaledRight<Engine>::bytes(keys, head_size);
  }

  char* chunk(int first_key) const {
    return memory_ + first_key / kChunkKeys * chunk_bytes(kChunkKeys, head_size_);
  }

  static void pack_keys(const Engine& engine, const Source from, const ScaledRight<Engine> to) {
    for (int key = 0; key < round_up(from.keys, Engine::kTileCols); key += kLanes) {
      from.prefetch(key + kLanes, kLanes);
      Vec by_channel[kMaxHeadSize];
      for (int channel = 0; channel < to.matrix.padded_depth(); channel += kLanes) {
        Vec block[kLanes];
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) block[i] = from.at(key + i, channel);
        transpose(block);
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) by_channel[channel + i] = block[i];
      }
      to.fill(engine, key, [&](int channel) { return by_channel[channel]; });
    }
  }

  static void pack_values(const Engine& engine, const Source from, const ScaledRight<Engine> to) {
    from.prefetch(0, from.keys);
    for (int channel = 0; channel < round_up(from.channels, Engine::kTileCols); channel += kLanes)
      to.fill(engine, channel, [&](int key) { return from.at(key, channel); });
  }

  char* memory_;
  int keys_, head_size_;
};

}  // namespace fused_vit::cpu::FUSED_VIT_ISA
