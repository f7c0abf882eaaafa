// Evens out the channels of a block before its weights are rounded.
//
// Where one weight's channel is only ever multiplied by another's, a factor can move between the
// two and leave the function as it was. Rounding is not so indifferent: a row of activations shares
// one step, as does a column of weights, and float16 has little range. So where either side of such
// a pair stands out, both are rescaled by a power of two, which is exact.
//
//   a norm's scale and shift  <->  the rows of the product that follows
//   the columns of q          <->  those of k
//   the columns of v          <->  the rows of the projection
//   a layer scale             <->  the columns of the product before it
//
// If one side is zero, the other becomes zero too. Only that holds across an activation.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "core/fused_vit.h"

namespace fused_vit {

class NamedWeights;

// What each row and each column of a weight is multiplied by. A vector has only columns.
struct Factors {
  std::vector<double> rows, columns;  // empty: all 1

  void apply(const fv_tensor& weight, float* out) const;
};

// By name, for the weights that change. Matrices that are quantised already stay as they are.
using Balance = std::map<std::string, Factors>;

// `block` is as for NamedWeights::take_attention.
Balance balance_attention(const NamedWeights& weights, const std::string& block, int dim,
                          int heads);
Balance balance_ffn(const NamedWeights& weights, const std::string& block, int dim);

}  // namespace fused_vit
