#pragma once

#include <string>

#include "base/error.h"

namespace fused_vit {

// The type of the matrix operands. Sums, norms, softmax and the residual stream are always float32.
enum class Precision {
  kAuto,
  kFp32,
  kBf16x3,
  kBf16,
  kFp16,
  kInt8,
  kWeightOnlyInt8,
  kWeightOnlyInt4
};
constexpr const char* kPrecisionNames[] = {"auto", "fp32", "bf16x3",           "bf16",
                                           "fp16", "int8", "weight_only_int8", "weight_only_int4"};

// Of the blocks' quantised weights, or 0 where they stay floats.
constexpr int weight_bits(Precision precision) {
  return precision < Precision::kInt8 ? 0 : precision == Precision::kWeightOnlyInt4 ? 4 : 8;
}

inline const char* name_of(Precision precision) {
  return kPrecisionNames[static_cast<int>(precision)];
}

inline Precision parse_precision(const std::string& name) {
  return parse_enum<Precision>("precision", name, kPrecisionNames);
}

}  // namespace fused_vit
