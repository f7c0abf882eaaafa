// How the two sides of a product lie in memory, for any engine. docs/design.md has a picture.
#pragma once

#include "base/arithmetic.h"
#include "cpu/engines/contract.h"

namespace fused_vit::cpu::FUSED_VIT_ISA {

template <class Engine>
FUSED_VIT_INLINE Vec add_sums(Vec a, Vec b) {
  return Engine::kInteger ? add_integers(a, b) : a + b;
}

// The true product is (sum - both corrections) * both units. Corrections have the type of the
// sums.
struct RowScale {
  float correction, unit;
};

// Takes both corrections off a sum, and applies the row's unit. The column's is still to come.
template <class Engine>
FUSED_VIT_INLINE Vec unscale_row(Vec sum, const RowScale& row, const float* column_correction) {
  if constexpr (Engine::kInteger) {
    Bits product = bit_cast<Bits>(sum);
    if constexpr (Engine::kPaired) product -= bit_cast<Bits>(splat_word(&row.correction));
    if constexpr (Engine::kPaired || Engine::kZeroPoint != 0)
      product -= bit_cast<Bits>(load(column_correction));
    return to_floats(bit_cast<Ints>(product)) * row.unit;
  } else if constexpr (Engine::kPaired) {
    return (sum - row.correction - load(column_correction)) * row.unit;
  } else {
    return sum;
  }
}

// Activations: [strips][groups][planes][kStripRows][kGroup], so a tile reads straight runs. The
// depth is padded with zeros. Padding rows may hold anything: they only reach padding results.
template <class Engine>
struct Left {
  using Element = typename Engine::Element;
  static constexpr int kGroupElements = Engine::kPlanes * Engine::kStripRows * Engine::kGroup;

  Left(void* memory, int depth)
      : data(static_cast<Element*>(memory)), groups(ceil_div(depth, Engine::kGroup)) {}

  static constexpr size_t elements(int rows, int depth) {
    return size_t{1} * ceil_div(rows, Engine::kStripRows) * ceil_div(depth, Engine::kGroup) *
           kGroupElements;
  }

  int padded_depth() const { return groups * Engine::kGroup; }
  size_t strip_stride() const { return size_t{kGroupElements} * groups; }

  FUSED_VIT_INLINE Element* at(unsigned row, unsigned k) const {
    return data + row / Engine::kStripRows * strip_stride() +
           row % Engine::kStripRows * Engine::kGroup + size_t{k / Engine::kGroup} * kGroupElements +
           k % Engine::kGroup;
  }

  Element* data;
  int groups;
};

// Weights, keys and values: [panels][groups][planes][words][kTileCols], zero-padded. A word is
// 32 bits of one column: one float, or the neighbours in depth that a dot product takes at once.
template <class Engine>
struct Right {
  using Element = typename Engine::Element;
  static constexpr int kGroupElements = Engine::kPlanes * Engine::kGroup * Engine::kTileCols;

  Right(void* memory, int depth)
      : data(static_cast<Element*>(memory)), groups(ceil_div(depth, Engine::kGroup)) {}

  static constexpr size_t bytes(int depth, int columns) {
    return sizeof(Element) * ceil_div(columns, Engine::kTileCols) *
           ceil_div(depth, Engine::kGroup) * kGroupElements;
  }

  int padded_depth() const { return groups * Engine::kGroup; }

  FUSED_VIT_INLINE Element* group(unsigned column, unsigned k) const {
    return data +
           (size_t{column / Engine::kTileCols} * groups + k / Engine::kGroup) * kGroupElements;
  }

  // For a paired engine: the correction of kLanes columns, once they are stored.
  FUSED_VIT_INLINE Vec correction(unsigned column) const {
    const float* words = reinterpret_cast<const float*>(group(column, 0));
    if constexpr (Engine::kPaired)
      return Engine::column_correction(words + column % Engine::kTileCols, groups);
    return Vec{};
  }

  // kLanes columns of rows k and k + 1, for an even k.
  FUSED_VIT_INLINE void store(const Engine& engine, unsigned k, unsigned column, Vec even,
                              Vec odd) const {
    engine.store_right(group(column, k), k % Engine::kGroup, column % Engine::kTileCols, even, odd);
  }

  Element* data;
  int groups;
};

}  // namespace fused_vit::cpu::FUSED_VIT_ISA
