// Both operands of a quantised product are first rotated, 64 inputs at a time. That leaves the
// product as it is, and spreads each outlier over its block, so that one scale serves a whole row
// or column.
#pragma once

#include "base/anywhere.h"

namespace fused_vit {

constexpr int kRotationBlock = 64;

// The rotation is x -> H (x * signs) / 8, with H Sylvester's Hadamard matrix. These signs are a
// bent function, which makes even a constant block come out flat: GELU's output has a large mean.
FUSED_VIT_ANYWHERE constexpr float rotation_sign(int i) {
  const int pairs = i & i >> 3 & 7;
  return (pairs ^ pairs >> 1 ^ pairs >> 2) & 1 ? -0.125f : 0.125f;
}

}  // namespace fused_vit
