// Integer and paired engines divide each row and each column by a unit of its own before they
// multiply. For integers that is the quantisation step.
#pragma once

#include "cpu/engines/operands.h"

namespace fused_vit::cpu::FUSED_VIT_ISA {

// How large the values in each lane are, which is what an engine chooses a unit by.
struct Extent {
  // As integers, magnitudes keep their order and NaN is above them all.
  static FUSED_VIT_INLINE Vec larger(Vec a, Vec b) {
    const Ints x = bit_cast<Ints>(a), y = bit_cast<Ints>(b);
    return bit_cast<Vec>(x > y ? x : y);
  }

  template <int Count>
  FUSED_VIT_INLINE void add(const Vec (&values)[Count]) {
    Vec largest = magnitude(values[0]), sum = values[0] * values[0];
#pragma GCC unroll 16
    for (int i = 1; i < Count; ++i) {
      largest = larger(largest, magnitude(values[i]));
      sum += values[i] * values[i];
    }
    peak = larger(peak, largest);
    squares += sum;
  }

  Vec peak, squares;
};

// Lane i describes all of row i.
template <class ExtentOf>
FUSED_VIT_INLINE Extent extent_of_rows(int rows, ExtentOf of) {
  return {fold_rows(
              rows, [&](int i) { return of(i).peak; }, Extent::larger),
          fold_rows(rows, [&](int i) { return of(i).squares; }, add_floats)};
}

// Never 0, and NaN if any value is not finite, since codes can't show that.
FUSED_VIT_INLINE Vec integer_unit(Vec finest, const Extent& extent) {
  return at_least(finest, splat(1e-35f)) + extent.peak * 0;
}

// Makes up to kLanes rows of `to` from floats, which may be in the same place. Lane i of `extent`
// is row i's. Several rows at once share the latency of the square root and the sums over lanes.
template <class Engine, class RowAt>
FUSED_VIT_INLINE void scale_rows(const Engine engine, int rows, RowAt row_at, int group_stride,
                                 const Extent& extent, const Left<Engine> to, int first_row,
                                 RowScale* scales) {
  float units[kLanes], factors[kLanes];
  store(units, Engine::unit_for(extent, to.padded_depth()));
  store(factors, 1.0f / load(units));
  [[maybe_unused]] Vec corrections[kLanes];
  for (int i = 0; i < rows; ++i) {
    const Vec factor = splat(factors[i]);
    const float* values = row_at(i);
    float* words = reinterpret_cast<float*>(to.at(first_row + i, 0));
    Vec correction{};
    for (int group = to.groups; group > 0; --group) {
#pragma GCC unroll 4
      for (int word = 0; word < kWordsPerGroup<Engine>; word += kLanes) {
        const Vec encoded = engine.encode(values + word * kPerWord<Engine>, factor);
        store(words + word, encoded);
        if constexpr (Engine::kPaired) Engine::add_row_correction(correction, encoded);
      }
      values += group_stride;
      words += to.kGroupElements / kPerWord<Engine>;
    }
    corrections[i] = correction;
  }
  float totals[kLanes] = {};
  if constexpr (Engine::kPaired)
    store(totals, fold_rows(rows, [&](int i) { return corrections[i]; }, add_sums<Engine>));
  for (int i = 0; i < rows; ++i) scales[first_row + i] = {totals[i], units[i]};
}

}  // namespace fused_vit::cpu::FUSED_VIT_ISA
