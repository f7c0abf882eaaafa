// What the small layers of a head do to each row. Both devices evaluate it from here.
#pragma once

#include <math.h>

#include "base/anywhere.h"

namespace fused_vit {

struct RowFunction {
  enum Kind { kScaleAndShift, kTanh, kUnitLength, kAverage };

  Kind kind;
  const float* scale = nullptr;  // kScaleAndShift: one of each for every column
  const float* shift = nullptr;

  // `squares` is the row's sum of squares, and `other` the row that kAverage takes as well.
  FUSED_VIT_ANYWHERE float operator()(const float* row, const float* other, int column,
                                      float squares) const {
    const float x = row[column];
    if (kind == kScaleAndShift) return x * scale[column] + shift[column];
    if (kind == kTanh) return tanhf(x);
    if (kind == kAverage) return (x + other[column]) / 2;
    return x / sqrtf(squares < 1e-24f ? 1e-24f : squares);  // as Paddle's normalize
  }
};

}  // namespace fused_vit
