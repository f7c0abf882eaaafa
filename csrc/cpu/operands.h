// How the two sides of a product lie in memory, for any engine.
//
// An engine multiplies one tile of kTileRows x kTileCols, stepping through the depth in groups of
// kGroup. It stores each value as kPlanes Elements: two for a value split into high and low parts.
#pragma once

#include "core/arithmetic.h"
#include "cpu/vec.h"

namespace fused_vit::cpu::FUSED_VIT_TIER {

constexpr int kCacheLine = 64;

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
    return data + row / Engine::kStripRows * strip_stride() + row % Engine::kStripRows * Engine::kGroup +
           size_t{k / Engine::kGroup} * kGroupElements + k % Engine::kGroup;
  }

  Element* data;
  int groups;
};

// Weights, keys and values: [panels of kTileCols][groups][the engine's own order], zero-padded.
template <class Engine>
struct Right {
  using Element = typename Engine::Element;
  static constexpr int kGroupElements = Engine::kPlanes * Engine::kGroup * Engine::kTileCols;

  Right(const void* memory, int depth)
      : data(static_cast<Element*>(const_cast<void*>(memory))),
        groups(ceil_div(depth, Engine::kGroup)) {}

  static constexpr size_t bytes(int depth, int columns) {
    return sizeof(Element) * ceil_div(columns, Engine::kTileCols) *
           ceil_div(depth, Engine::kGroup) * kGroupElements;
  }

  int padded_depth() const { return groups * Engine::kGroup; }

  FUSED_VIT_INLINE Element* group(unsigned column, unsigned k) const {
    return data + (size_t{column / Engine::kTileCols} * groups + k / Engine::kGroup) * kGroupElements;
  }

  // kLanes columns of rows k and k + 1, for an even k.
  FUSED_VIT_INLINE void store(const Engine& engine, unsigned k, unsigned column, Vec even,
                              Vec odd) const {
    engine.store_right(group(column, k), k % Engine::kGroup, column % Engine::kTileCols, even, odd);
  }

  Element* data;
  int groups;
};

// For an engine that rescales rows: true product = (sum - excess) * scale.
struct RowTerms {
  float excess, scale;
};

// sums[:rows, :kTileCols] (+)= left * right. Sums of padding rows, up to the strip's end, may be
// written too.
template <class Element>
struct Tile {
  const Element* left;
  size_t strip_stride;
  const Element* right;
  int groups;
  int rows;
  float* sums;
  int sums_stride;
  bool accumulate;
};

}  // namespace fused_vit::cpu::FUSED_VIT_TIER
