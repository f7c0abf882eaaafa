// What an engine must provide. An engine is a number format with an inner loop that multiplies one
// tile in it. Gemm, Attention and OperandWriter are written once over this contract, and
// keeps_contract() checks it for each engine that is compiled.
//
// Every engine
//   Element                     the stored type
//   kTileRows, kTileCols        mr and nr
//   kStripRows                  the rows that the left operand interleaves
//   kGroup                      the depth that one turn of the inner loop takes
//   multiply(tile)              see Tile
//   for_attention()             the engine that attention's own two products run on
//   the flags of EngineDefaults
// Unless it is scaled
//   store_left(at, values)      converts and stores kLanes activations
// If it is scaled, that is, integer or paired
//   unit_for(extent, depth)     what to divide a row or column by
//   encode(values, factor)      the next vector of stored words, from floats times 1 / unit
// Unless it multiplies quantised weights as they are
//   store_right(group, k, column, even, odd)   stores kLanes columns of rows k and k + 1
// If it is integer
//   kZeroPoint                  the code of an activation of 0
// If it is paired
//   add_row_correction(total, words), column_correction(words, groups)   see paired_products.h
// If it multiplies asynchronously
//   multiply(tile, vector_work) also calls vector_work() once in each group
#pragma once

#include <type_traits>

#include "cpu/engines/prefetcher.h"
#include "cpu/gemm_plan.h"

namespace fused_vit::cpu::FUSED_VIT_ISA {

struct EngineDefaults {
  static constexpr int kPlanes = 1;        // Elements for each value: 2 for a high and a low part
  static constexpr int kWeightBits = 0;    // 8 or 4 if quantised; then both operands are rotated
  static constexpr bool kInteger = false;  // sums are int32
  static constexpr bool kPaired = false;   // see paired_products.h
  static constexpr bool kFastActivations = false;  // it rounds so much that exp and GELU may too
  static constexpr bool kWidensWeights = false;    // see WeightOnly
  static constexpr bool kAsyncMultiply = false;    // products run beside the vector units
  struct Session {};                               // a thread holds one while it multiplies
};

// Quantised weights, which Gemm widens to Base's type one slice of a panel at a time.
template <class Base, int Bits>
struct WeightOnly : Base {
  static constexpr int kWeightBits = Bits;
  static constexpr bool kWidensWeights = true, kAsyncMultiply = false;
};

// Whether each row and column is divided by a unit of its own, so that sums must be unscaled.
template <class Engine>
constexpr bool kScaled = Engine::kInteger || Engine::kPaired;

// A word is 32 bits.
template <class Engine>
constexpr int kPerWord = sizeof(float) / sizeof(typename Engine::Element);

template <class Engine>
constexpr int kWordsPerGroup = Engine::kGroup / kPerWord<Engine>;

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
  Prefetcher ahead = {};  // takes a step in each group
};

struct Extent;

template <class Engine>
constexpr bool keeps_contract() {
  using Element = typename Engine::Element;
  static_assert(sizeof(float) % sizeof(Element) == 0, "a word is whole Elements");
  static_assert(Engine::kTileRows % Engine::kStripRows == 0, "a tile is whole strips");
  static_assert(Engine::kTileCols % kLanes == 0, "a row of a tile is whole vectors");
  static_assert(kMaxBlockColumns % Engine::kTileCols == 0, "a block is whole panels");
  static_assert(Engine::kGroup % kLanes == 0, "a row's group is whole vectors");
  static_assert(std::is_trivially_copyable_v<Engine>, "the loops take engines by value");
  static_assert(std::is_void_v<decltype(Engine::multiply(Tile<Element>{}))>);

  using ForAttention = std::decay_t<decltype(Engine{}.for_attention())>;
  static_assert(ForAttention::kWeightBits == 0, "keys and values are never rotated");

  if constexpr (kScaled<Engine>) {
    static_assert(Engine::kPlanes == 1 && kWordsPerGroup<Engine> % kLanes == 0,
                  "scale_rows encodes whole vectors of words");
    static_assert(std::is_same_v<decltype(Engine{}.encode(nullptr, Vec{})), Vec>);
    static_assert(std::is_invocable_v<decltype(Engine::unit_for), const Extent&, int>);
  } else {
    static_assert(std::is_void_v<decltype(Engine{}.store_left(nullptr, Vec{}))>);
  }
  if constexpr (Engine::kWeightBits == 0 || Engine::kWidensWeights) {
    static_assert(std::is_void_v<decltype(Engine{}.store_right(nullptr, 0, 0, Vec{}, Vec{}))>);
  }
  if constexpr (Engine::kInteger) {
    static_assert(Engine::kZeroPoint == 0 || !Engine::kPaired, "both use the column's correction");
  }
  static_assert(!(Engine::kAsyncMultiply && Engine::kWidensWeights), "only slices are widened");
  return true;
}

}  // namespace fused_vit::cpu::FUSED_VIT_ISA
