// How the two sides of a product lie in memory, for any engine.
//
// An engine multiplies one tile of kTileRows x kTileCols, stepping through the depth in groups of
// kGroup. It stores each value as kPlanes Elements: two for a value split into high and low parts.
#pragma once

#include "core/arithmetic.h"
#include "cpu/vec.h"

namespace fused_vit::cpu::FUSED_VIT_TIER {

constexpr int kCacheLine = 64;

// What an engine has unless it says otherwise.
struct EngineDefaults {
  static constexpr int kPlanes = 1;
  static constexpr int kWeightBits = 0;  // if quantised; then both operands are rotated
  static constexpr bool kInteger = false, kWidensWeights = false, kPaired = false,
                        kRunsBesideVectors = false;
  struct Session {};  // held while multiplying
};

// Quantised weights, widened to Base's type a slice at a time.
template <class Base, int Bits>
struct WeightOnly : Base {
  static constexpr int kWeightBits = Bits;
  static constexpr bool kWidensWeights = true, kRunsBesideVectors = false;
};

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

  Right(const void* memory, int depth)
      : data(static_cast<Element*>(const_cast<void*>(memory))),
        groups(ceil_div(depth, Engine::kGroup)) {}

  static constexpr size_t bytes(int depth, int columns) {
    return sizeof(Element) * ceil_div(columns, Engine::kTileCols) *
           ceil_div(depth, Engine::kGroup) * kGroupElements;
  }

  int padded_depth() const { return groups * Engine::kGroup; }

  FUSED_VIT_INLINE Element* group(unsigned column, unsigned k) const {
    return data +
           (size_t{column / Engine::kTileCols} * groups + k / Engine::kGroup) * kGroupElements;
  }

  // kLanes columns of rows k and k + 1, for an even k.
  FUSED_VIT_INLINE void store(const Engine& engine, unsigned k, unsigned column, Vec even,
                              Vec odd) const {
    engine.store_right(group(column, k), k % Engine::kGroup, column % Engine::kTileCols, even, odd);
  }

  Element* data;
  int groups;
};

// For an engine that rescales rows: true product = (sum - excess - the column's excess) * scale.
struct RowTerms {
  float excess, scale;
};

// sums[:rows, :kTileCols] (+)= left * right. Sums of padding rows, up to the strip's end, may be
// written too. An integer engine keeps the bits of int32 in them.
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
