// Calibration-free quantisation of a weight. Saved static models hold the result, so it is a stored
// format; docs/formats.md describes it.
#pragma once

#include <cstdint>
#include <vector>

#include "base/types.h"
#include "quant/rotation.h"

namespace fused_vit {

constexpr int kInt4Group = 32;
constexpr int kMaxQuantizedInputs = 1 << 16;  // keeps a sum of int8 products inside an int32

// A rotated weight of [depth, outputs], where depth is the inputs padded to whole blocks.
//   8 bits: codes [depth, outputs] in -127..127; value = code * scales[output], float32.
//   4 bits: codes [depth / 2, outputs] in 0..15, even rows in the low half of a byte; value =
//           code * step + offset, with scales [depth / 32, outputs, (step, offset)] in bfloat16.
struct Quantized {
  Quantized(int bits, int inputs, int outputs);

  std::vector<int64_t> codes_shape() const { return {depth * bits / 8, outputs}; }
  std::vector<int64_t> scales_shape() const;
  fv_dtype scales_dtype() const { return bits == 8 ? FV_FLOAT32 : FV_BFLOAT16; }

  void fill_from(const fv_tensor& weight);

  int bits, depth, outputs;
  std::vector<int8_t> codes;
  std::vector<uint32_t> scales;  // the bits of one float32, or of two bfloat16
};

}  // namespace fused_vit
