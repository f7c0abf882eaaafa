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

#include "model/weights.h"

namespace fused_vit {

// Replaces the weights that change. Only attention and FFN layers have any, and not if their
// matrices are quantised already.
void balance(const LayerSpec& layer, LayerWeights& weights);

}  // namespace fused_vit
