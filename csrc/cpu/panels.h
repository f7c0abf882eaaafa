// A linear layer's weights as the right operand of a product.
#pragma once

#include <algorithm>

#include "cpu/kernels.h"
#include "cpu/operands.h"
#include "cpu/thread_pool.h"

namespace fused_vit::cpu::FUSED_VIT_TIER {

// Three floats for each padded column, then the panels. A panel is cut along the depth into blocks
// of [words][kTileCols]: the engine's groups, or for quantised weights 64 rows of codes. At 4 bits
// those are 8 words, followed by the step and offset of each half.
template <class Engine>
class Panels {
  static constexpr int kCols = Engine::kTileCols, kBits = Engine::kWeightBits;
  static constexpr int kCodeWords = kRotationBlock * kBits / 32;
  static constexpr int kGroupWords = kBits == 4 ? kRotationBlock / kInt4Group : 0;

 public:
  using Element = typename Engine::Element;
  static constexpr int kBlockDepth = kBits ? kRotationBlock : Engine::kGroup;
  static constexpr size_t kBlockBytes = kBits
                                            ? (kCodeWords + kGroupWords) * kCols * sizeof(uint32_t)
                                            : Right<Engine>::kGroupElements * sizeof(Element);

  static size_t bytes(int inputs, int outputs) {
    return 3 * sizeof(float) * padded(outputs) +
           kBlockBytes * ceil_div(inputs, kBlockDepth) * ceil_div(outputs, kCols);
  }

  explicit Panels(const PackedLinear& linear)
      : scale(static_cast<float*>(linear.data)),
        bias(scale + padded(linear.outputs)),
        excess(bias + padded(linear.outputs)),
        blocks(ceil_div(linear.inputs, kBlockDepth)),
        data_(reinterpret_cast<char*>(excess + padded(linear.outputs))) {}

  template <class T = Element>
  FUSED_VIT_INLINE T* at(unsigned column, int block) const {
    return reinterpret_cast<T*>(data_ + (size_t{column / kCols} * blocks + block) * kBlockBytes);
  }

  void pack(const Engine& engine, const LinearReader& linear, int threads) const {
    parallel_for(threads, ceil_div(linear.outputs, kPackColumns), [&](int piece, int) {
      const int first = piece * kPackColumns;
      const int count = std::min(kPackColumns, round_up(linear.outputs, kCols) - first);
      for (int column = first; column < first + count; column += kLanes) {
        store(scale + column, load(linear.scale + column, linear.outputs - column));
        store(bias + column, load(linear.bias + column, linear.outputs - column));
      }
      if constexpr (kBits != 0) {
        pack_codes(linear, first, count);
      } else {
        pack_floats(engine, linear, first, count);
      }
    });
  }

  // Blocks of one panel, in the layout that the engine multiplies.
  void widen(const Engine engine, int column, int first_block, int count, Element* memory) const {
    const Right<Engine> out(memory, count * kBlockDepth);
    constexpr int kPerWord = 32 / kBits;
    for (int block = 0; block < count; ++block) {
      for (int j = 0; j < kCols; j += kLanes) {
        const float* words = at<float>(column, first_block + block) + j;
        for (int word = 0; word < kCodeWords; ++word) {
          const Bits codes = bit_cast<Bits>(load(words + word * kCols));
          const auto value = [&](int i) __attribute__((always_inline)) {
            if constexpr (kBits == 8) return to_floats(bit_cast<Ints>(codes << (24 - 8 * i)) >> 24);
            const Bits line =
                bit_cast<Bits>(load(words + (kCodeWords + word * kPerWord / kInt4Group) * kCols));
            return to_floats(bit_cast<Ints>(codes >> 4 * i & 15)) * bit_cast<Vec>(line << 16) +
                   bit_cast<Vec>(line & 0xffff0000);
          };
#pragma GCC unroll 4
          for (int i = 0; i < kPerWord; i += 2) {
            out.store(engine, block * kBlockDepth + word * kPerWord + i, j, value(i), value(i + 1));
          }
        }
      }
    }
  }

  float* const scale;
  float* const bias;
  float* const excess;  // see RowTerms; for an integer engine, the bits of an int32
  const int blocks;

 private:
  static constexpr int kPackColumns = 128;  // read at a time: a few cache lines from each row

  static int padded(int outputs) { return round_up(outputs, std::max(kCols, 16)); }

  void pack_floats(const Engine& engine, const LinearReader& linear, int first, int count) const {
    const Right<Engine> right(data_, linear.inputs);
    for (int k = 0; k < right.padded_depth(); k += 2) {
      float even[kPackColumns], odd[kPackColumns];
      linear.read(linear.context, k, first, count, even);
      linear.read(linear.context, k + 1, first, count, odd);
      for (int j = 0; j < count; j += kLanes)
        right.store(engine, k, first + j, load(even + j), load(odd + j));
    }
    if constexpr (Engine::kPaired) {
      for (int column = first; column < first + count; column += kLanes) {
        Engine::balance_columns(at(column, 0) + column % kCols, right.padded_depth(),
                                scale + column, excess + column);
      }
    }
  }

  // Padding columns keep the zeros of fresh memory.
  void pack_codes(const LinearReader& linear, int first, int count) const {
    const int64_t stride = linear.outputs;
    const int last = std::min(first + count, linear.outputs);
    int32_t totals[kPackColumns] = {};
    for (int block = 0; block < blocks; ++block) {
      for (int column = first; column < last; ++column) {
        int8_t* words = at<int8_t>(column, block) + column % kCols * 4;
        const int8_t* codes = linear.codes + block * kCodeWords * 4 * stride + column;
        int32_t total = 0;
#pragma GCC unroll 8
        for (int i = 0; i < kCodeWords * 4; ++i)
          total += words[i / 4 * kCols * 4 + i % 4] = codes[i * stride];
        totals[column - first] += total;
        for (int group = 0; group < kGroupWords; ++group) {
          std::memcpy(words + (kCodeWords + group) * kCols * 4,
                      linear.code_scales + (block * kGroupWords + group) * stride + column, 4);
        }
      }
    }
    for (int column = first; column < last && kBits == 8; ++column) {
      scale[column] *= bit_cast<float>(linear.code_scales[column]);
      if constexpr (Engine::kInteger)
        excess[column] = bit_cast<float>(totals[column - first] * Engine::kZeroPoint);
    }
  }

  char* const data_;
};

}  // namespace fused_vit::cpu::FUSED_VIT_TIER
