// A linear layer's weights as the right operand of a product.
#pragma once

#include <algorithm>

#include "base/thread_pool.h"
#include "cpu/engines/scaling.h"
#include "cpu/kernels.h"

namespace fused_vit::cpu::FUSED_VIT_ISA {

// Memory: [scale][bias][correction][1 / unit], each a float for every padded column; then the
// panels, as [panel][step of the depth][word][kTileCols].
//
// A step is one of the engine's groups. For quantised weights it is 64 rows of codes: 16 words at 8
// bits; at 4 bits, 8 words and then one with the scale and offset of each half.
template <class Engine>
class WeightPanels {
  static constexpr int kCols = Engine::kTileCols, kBits = Engine::kWeightBits;
  static constexpr int kCodeWords = kRotationBlock * kBits / 32;
  static constexpr int kGroupWords = kBits == 4 ? kRotationBlock / kInt4Group : 0;
  static constexpr bool kWidensToIntegers = Engine::kWidensWeights && Engine::kInteger;

 public:
  using Element = typename Engine::Element;
  static constexpr int kStepDepth = kBits ? kRotationBlock : Engine::kGroup;
  static constexpr size_t kStepBytes = kBits ? (kCodeWords + kGroupWords) * kCols * sizeof(uint32_t)
                                             : Right<Engine>::kGroupElements * sizeof(Element);

  static size_t bytes(int inputs, int outputs) {
    return 4 * sizeof(float) * padded(outputs) +
           kStepBytes * ceil_div(inputs, kStepDepth) * ceil_div(outputs, kCols);
  }

  explicit WeightPanels(const PackedWeights& linear)
      : scale(static_cast<float*>(linear.data)),
        bias(scale + padded(linear.outputs)),
        correction(bias + padded(linear.outputs)),
        steps(ceil_div(linear.inputs, kStepDepth)),
        inverse_unit_(correction + padded(linear.outputs)),
        data_(reinterpret_cast<char*>(inverse_unit_ + padded(linear.outputs))) {}

  template <class T = Element>
  FUSED_VIT_INLINE T* at(unsigned column, int step) const {
    return reinterpret_cast<T*>(data_ + (size_t{column / kCols} * steps + step) * kStepBytes);
  }

  void pack(const Engine& engine, const LinearReader& linear, int threads) const {
    parallel_for(threads, ceil_div(linear.outputs, kPackColumns), [&](int task, int) {
      const int first = task * kPackColumns;
      const int count = std::min(kPackColumns, round_up(linear.outputs, kCols) - first);
      for (int column = first; column < first + count; column += kLanes) {
        store(scale + column, load(linear.scale + column, linear.outputs - column));
        store(bias + column, load(linear.bias + column, linear.outputs - column));
      }
      if constexpr (kBits != 0) {
        pack_codes(linear, first, count);
        if constexpr (kWidensToIntegers) prepare_widening(engine, first, count);
      } else {
        pack_floats(engine, linear, first, count);
      }
    });
  }

  // Steps of one panel, in the layout that the engine multiplies.
  void widen(const Engine engine, int column, int first_step, int count, Element* memory) const {
    const Right<Engine> out(memory, count * kStepDepth);
    for (int step = 0; step < count; ++step) {
      for (int j = 0; j < kCols; j += kLanes) {
        if constexpr (kWidensToIntegers && kBits == 8) {
          widen_bytes(at<float>(column, first_step + step) + j,
                      reinterpret_cast<float*>(out.group(0, step * kStepDepth)) + j);
        } else {
          decode(column + j, first_step + step,
                 kWidensToIntegers ? load(inverse_unit_ + column + j) : splat(1),
                 [&](int k, Vec even, Vec odd) __attribute__((always_inline)) {
                   out.store(engine, step * kStepDepth + k, j, even, odd);
                 });
        }
      }
    }
  }

  float* const scale;
  float* const bias;
  float* const correction;  // see RowScale
  const int steps;

 private:
  static constexpr int kPackColumns = 128;  // read at a time: a few cache lines from each row

  static int padded(int outputs) { return round_up(outputs, std::max(kCols, 16)); }

  // Where in its word a byte of codes lies. widen_bytes wants neighbours 16 bits apart.
  static constexpr int byte_in_word(int i) {
    return kWidensToIntegers && kBits == 8 ? i / 2 + i % 2 * 2 : i;
  }

  static FUSED_VIT_INLINE void widen_bytes(const float* from, float* to) {
#pragma GCC unroll 4
    for (int word = 0; word < kCodeWords; ++word) {
      const Bits codes = bit_cast<Bits>(load(from + word * kCols));
      store(to + 2 * word * kCols, bit_cast<Vec>(bit_cast<Shorts>(codes << 8) >> 8));
      store(to + (2 * word + 1) * kCols, bit_cast<Vec>(bit_cast<Shorts>(codes) >> 8));
    }
  }

  // Calls emit(k, row k, row k + 1) down one step of kLanes columns. `inverse_unit` is for 4 bits.
  template <class Emit>
  FUSED_VIT_INLINE void decode(int column, int step, Vec inverse_unit, Emit emit) const {
    constexpr int kWordCodes = 32 / kBits;
    const float* words = at<float>(column, step) + column % kCols;
    for (int word = 0; word < kCodeWords; ++word) {
      const Bits codes = bit_cast<Bits>(load(words + word * kCols));
      const auto value = [&](int i) __attribute__((always_inline)) {
        if constexpr (kBits == 8) return to_floats(bit_cast<Ints>(codes << (24 - 8 * i)) >> 24);
        const Bits line =
            bit_cast<Bits>(load(words + (kCodeWords + word * kWordCodes / kInt4Group) * kCols));
        return to_floats(bit_cast<Ints>(codes >> 4 * i & 15)) *
                   (bit_cast<Vec>(line << 16) * inverse_unit) +
               bit_cast<Vec>(line & 0xffff0000) * inverse_unit;
      };
#pragma GCC unroll 4
      for (int i = 0; i < kWordCodes; i += 2) emit(word * kWordCodes + i, value(i), value(i + 1));
    }
  }

  void set_unit(int column, const Extent& extent) const {
    const Vec unit = Engine::unit_for(extent, steps * kStepDepth);
    store(scale + column, load(scale + column) * unit);
    store(inverse_unit_ + column, 1.0f / unit);
  }

  void prepare_widening(const Engine& engine, int first, int count) const {
    for (int column = first; kBits == 4 && column < first + count; column += kLanes) {
      Extent extent{};
      for (int step = 0; step < steps; ++step)
        decode(column, step, splat(1), [&](int, Vec even, Vec odd) { extent.add({even, odd}); });
      set_unit(column, extent);
    }
    if constexpr (Engine::kPaired) {
      alignas(kCacheLine) Element memory[kStepDepth * kCols];
      const Right<Engine> widened(memory, kStepDepth);
      for (int column = first; column < first + count; column += kCols) {
        for (int step = 0; step < steps; ++step) {
          widen(engine, column, step, 1, memory);
          for (int j = 0; j < kCols; j += kLanes) {
            store(correction + column + j,
                  add_integers(load(correction + column + j), widened.correction(j)));
          }
        }
      }
    }
  }

  void pack_floats(const Engine& engine, const LinearReader& linear, int first, int count) const {
    const Right<Engine> right(data_, linear.inputs);
    const auto read_all = [&](auto take) {
      for (int k = 0; k < right.padded_depth(); k += 2) {
        float even[kPackColumns], odd[kPackColumns];
        linear.read(linear.context, k, first, count, even);
        linear.read(linear.context, k + 1, first, count, odd);
        for (int j = 0; j < count; j += kLanes) take(k, first + j, load(even + j), load(odd + j));
      }
    };
    if constexpr (kScaled<Engine>) {
      Extent extents[kPackColumns / kLanes] = {};
      read_all([&](int, int column, Vec even, Vec odd) {
        extents[(column - first) / kLanes].add({even, odd});
      });
      for (int j = 0; j < count; j += kLanes) set_unit(first + j, extents[j / kLanes]);
    }
    read_all([&](int k, int column, Vec even, Vec odd) {
      const Vec inverse_unit = kScaled<Engine> ? load(inverse_unit_ + column) : splat(1);
      right.store(engine, k, column, even * inverse_unit, odd * inverse_unit);
    });
    for (int column = first; column < first + count; column += kLanes)
      store(correction + column, right.correction(column));
  }

  // Padding columns keep the zeros of fresh memory.
  void pack_codes(const LinearReader& linear, int first, int count) const {
    const int64_t stride = linear.outputs;
    const int last = std::min(first + count, linear.outputs);
    int32_t totals[kPackColumns] = {};
    for (int step = 0; step < steps; ++step) {
      for (int column = first; column < last; ++column) {
        int8_t* words = at<int8_t>(column, step) + column % kCols * 4;
        const int8_t* codes = linear.codes + step * kCodeWords * 4 * stride + column;
        int32_t total = 0;
#pragma GCC unroll 8
        for (int i = 0; i < kCodeWords * 4; ++i)
          total += words[i / 4 * kCols * 4 + byte_in_word(i % 4)] = codes[i * stride];
        totals[column - first] += total;
        for (int group = 0; group < kGroupWords; ++group) {
          std::memcpy(words + (kCodeWords + group) * kCols * 4,
                      linear.code_scales + (step * kGroupWords + group) * stride + column, 4);
        }
      }
    }
    for (int column = first; column < last && kBits == 8; ++column) {
      scale[column] *= bit_cast<float>(linear.code_scales[column]);
      if constexpr (Engine::kInteger)
        correction[column] = bit_cast<float>(totals[column - first] * Engine::kZeroPoint);
    }
  }

  float* const inverse_unit_;
  char* const data_;
};

}  // namespace fused_vit::cpu::FUSED_VIT_ISA
