// The online softmax of a few queries, whose scores come one chunk of keys at a time.
#pragma once

#include "cpu/engines/scaling.h"
#include "cpu/simd/activation.h"

namespace fused_vit::cpu::FUSED_VIT_ISA {

// The left operand of either of attention's products: a row for each query.
template <class Engine, int Queries, int MaxDepth>
struct QueryRows {
  using Memory = typename Engine::Element[Left<Engine>::elements(Queries, MaxDepth)];

  QueryRows(Memory& memory, int depth) : matrix(memory, depth) {}

  Left<Engine> matrix;
  RowScale scales[Queries];
};

// Scores are in units of log2. The state has one value for each query, so kLanes queries are
// updated with one vector.
template <class Engine, int Queries, int Keys>
struct OnlineSoftmax {
  // Turns `rows` rows of scores, from `first` on, into weights that are not yet divided by their
  // total. Lane i of `highest` is the highest score of row first + i, so `rows` is up to kLanes.
  FUSED_VIT_INLINE void add_chunk(const Engine engine, float (*scores)[Keys], int first, int rows,
                                  Vec highest, bool is_first_chunk,
                                  QueryRows<Engine, Queries, Keys>& weights) {
    const Left<Engine> matrix = weights.matrix;
    // It starts finite, so that no difference is NaN if a bias masks a whole chunk.
    const Vec old_peak = is_first_chunk ? splat(-3e38f) : load(peak + first);
    const Vec new_peak = at_least(highest, old_peak);
    const Vec factor = exp2_of_negative<false>(old_peak - new_peak);
    store(peak + first, new_peak);
    store(rescale + first, factor);
    float max_weight[kLanes];
    store(max_weight, exp2_of_negative<Engine::kFastActivations>(highest - new_peak));

    Vec sums[kLanes], squares[kLanes];
    for (int i = 0; i < rows; ++i) {
      const Vec row_peak = splat(peak[first + i]);
      float* floats = scores[first + i];
      typename Engine::Element* stored = matrix.at(first + i, 0);
      Vec sum{}, square{};
      for (int group = matrix.groups; group > 0; --group) {
#pragma GCC unroll 8
        for (int j = 0; j < Engine::kGroup; j += kLanes) {
          const Vec weight =
              exp2_of_negative<Engine::kFastActivations>(load(floats + j) - row_peak);
          sum += weight;
          square += weight * weight;
          put_weights(engine, weight, max_weight[i], j, floats, stored);
        }
        floats += Engine::kGroup;
        stored += matrix.kGroupElements;
      }
      sums[i] = sum;
      if constexpr (kScaled<Engine>) squares[i] = square;
    }
    const Vec more = fold_rows(rows, [&](int i) { return sums[i]; }, add_floats);
    store(total + first, is_first_chunk ? more : load(total + first) * factor + more);

    if constexpr (kScaled<Engine>) {
      const Extent extent{load(max_weight),
                          fold_rows(rows, [&](int i) { return squares[i]; }, add_floats)};
      scale_rows(
          engine, rows, [&](int i) { return scores[first + i]; }, Engine::kGroup, extent, matrix,
          first, weights.scales);
    }
  }

  float peak[round_up(Queries, kLanes)];     // the highest score so far
  float total[round_up(Queries, kLanes)];    // of the weights so far
  float rescale[round_up(Queries, kLanes)];  // what earlier chunks' results are to be multiplied by

 private:
  // Weights j and up of a group. A scaled engine needs the whole row first, so its weights wait in
  // the place of their scores.
  static FUSED_VIT_INLINE void put_weights(const Engine& engine, Vec weights, float max_weight,
                                           int j, float* floats, typename Engine::Element* stored) {
    if constexpr (Engine::kInteger) {
      store(floats + j, weights + Engine::dither(j) * max_weight);
    } else if constexpr (kScaled<Engine>) {
      store(floats + j, weights);
    } else {
      engine.store_left(stored + j, weights);
    }
  }
};

}  // namespace fused_vit::cpu::FUSED_VIT_ISA
