#pragma once

#include "base/activation.h"
#include "cuda/kernels/chunk.h"

namespace fused_vit::cuda {

// Device code can't index a host array, but it can use each element as a constant.
template <int Term = 0>
FUSED_VIT_DEVICE float gelu_tail_exponent(float t) {
  constexpr float kCoefficient = kGeluTailFit[Term];
  if constexpr (Term + 1 == sizeof kGeluTailFit / sizeof(float)) {
    return kCoefficient;
  } else {
    return gelu_tail_exponent<Term + 1>(t) * t + kCoefficient;
  }
}

// The erf form in 11 instructions, where erff takes 25. The comparison keeps a NaN.
FUSED_VIT_DEVICE float gelu(float x) {
  const float t = fminf(fabsf(x), kGeluReach);
  return (x < 0 ? 0 : x) - t * exp2_fast(gelu_tail_exponent(t));
}

FUSED_VIT_DEVICE float quick_gelu(float x) {
  return __fdividef(x, 1 + exp2_fast(fminf(x * (-kQuickGeluSlope * kLog2E), 80.0f)));
}

template <int Count>
FUSED_VIT_DEVICE void activate(const Epilogue& epilogue, float (&values)[Count]) {
  if (!epilogue.activates) return;
  switch (epilogue.activation) {
    case Activation::kGelu:
#pragma unroll
      for (int i = 0; i < Count; ++i) values[i] = gelu(values[i]);
      break;
    case Activation::kQuickGelu:
#pragma unroll
      for (int i = 0; i < Count; ++i) values[i] = quick_gelu(values[i]);
      break;
  }
}

// An epilogue for one chunk of columns, which serves any number of rows.
class ColumnEpilogue {
 public:
  FUSED_VIT_DEVICE ColumnEpilogue(const Epilogue& epilogue, int column) : epilogue_(epilogue) {
    if (!epilogue.scale) return;
    scale_ = load_aligned(epilogue.scale, Type::kFloat32, column);
    bias_ = load_aligned(epilogue.bias, Type::kFloat32, column);
  }

  FUSED_VIT_DEVICE Chunk operator()(int64_t row, Chunk sums) const {
    if (epilogue_.row_scales) {
      const float row_scale = epilogue_.row_scales[row];
#pragma unroll
      for (int i = 0; i < kChunk; ++i) sums[i] *= row_scale;
    }
    if (epilogue_.scale) {
#pragma unroll
      for (int i = 0; i < kChunk; ++i) sums[i] = sums[i] * scale_[i] + bias_[i];
    }
    activate(epilogue_, sums.values);
    return sums;
  }

 private:
  const Epilogue epilogue_;
  Chunk scale_{}, bias_{};
};

// Asking for several of the further parts at once takes registers, and saves waiting.
template <int AtOnce = 1>
FUSED_VIT_DEVICE Chunk load(const Product& product, int64_t row, int column) {
  Chunk sums = load(product.sums, row, column);
#pragma unroll 1
  for (int first = 1; first < product.parts; first += AtOnce) {
    Chunk parts[AtOnce] = {};
#pragma unroll
    for (int p = 0; p < AtOnce; ++p) {
      const int64_t index = (row + (first + p) * product.part_rows) * product.sums.width + column;
      if (first + p < product.parts)
        parts[p] = load_aligned(product.sums.data, Type::kFloat32, index);
    }
#pragma unroll
    for (int i = 0; i < AtOnce * kChunk; ++i) sums[i % kChunk] += parts[i / kChunk][i % kChunk];
  }
  return ColumnEpilogue(product.epilogue, column)(row, sums);
}

}  // namespace fused_vit::cuda
