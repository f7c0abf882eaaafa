#include "quant/codes.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/tensor.h"
#include "base/thread_pool.h"

namespace fused_vit {
namespace {

// Columns are worked on side by side, in loops that the compiler vectorises.
constexpr int kColumns = 32;
using Row = float[kColumns];

uint32_t bits_of(float value) {
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  return bits;
}

float nearest_bf16(float value) {
  const uint32_t bits = (bits_of(value) + 0x8000) & 0xffff0000;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

// To the nearest integer in [low, high]. NaN becomes `low`; its scale carries it instead.
float round_within(float value, float low, float high) {
  constexpr float kRounder = 0x1.8p23f;
  return (std::min(high, std::max(low, value)) + kRounder) - kRounder;
}

void rotate(Row* block) {
  for (int i = 0; i < kRotationBlock; ++i) {
    for (float& value : block[i]) value *= rotation_sign(i);
  }
  for (int distance = 1; distance < kRotationBlock; distance *= 2) {
    for (int i = 0; i < kRotationBlock; i = (i + 1 + distance) & ~distance) {
      Row sum, difference;
      for (int j = 0; j < kColumns; ++j) {
        sum[j] = block[i][j] + block[i + distance][j];
        difference[j] = block[i][j] - block[i + distance][j];
      }
      std::memcpy(block[i], sum, sizeof sum);
      std::memcpy(block[i + distance], difference, sizeof difference);
    }
  }
}

void quantize_int8(const Row* rows, int first, int count, Quantized& out) {
  Row peak = {}, poison = {}, factor;
  for (int k = 0; k < out.depth; ++k) {
    for (int j = 0; j < kColumns; ++j) {
      peak[j] = std::max(peak[j], std::abs(rows[k][j]));
      poison[j] += rows[k][j] * 0;
    }
  }
  for (int j = 0; j < kColumns; ++j) factor[j] = peak[j] > 0 ? 127 / peak[j] : 0;
  for (int j = 0; j < count; ++j) out.scales[first + j] = bits_of(peak[j] / 127 + poison[j]);
  for (int k = 0; k < out.depth; ++k) {
    int8_t codes[kColumns];
    for (int j = 0; j < kColumns; ++j) codes[j] = round_within(rows[k][j] * factor[j], -127, 127);
    std::memcpy(&out.codes[int64_t{k} * out.outputs + first], codes, count);
  }
}

// Starts from the group's range, then alternates between the nearest codes and the line that fits
// those codes best.
void quantize_int4_group(const Row* rows, int group, int first, int count, Quantized& out) {
  constexpr int kRefinements = 3;
  Row offset, step, factor, mean = {}, codes[kInt4Group];
  std::memcpy(offset, rows[0], sizeof offset);
  std::memcpy(step, rows[0], sizeof step);
  for (int k = 0; k < kInt4Group; ++k) {
    for (int j = 0; j < kColumns; ++j) {
      offset[j] = std::min(offset[j], rows[k][j]);
      step[j] = std::max(step[j], rows[k][j]);
      mean[j] += rows[k][j] / kInt4Group;
    }
  }
  for (int j = 0; j < kColumns; ++j) step[j] = (step[j] - offset[j]) / 15;
  for (int round = 0;; ++round) {
    Row sum = {}, squares = {}, products = {};
    for (int j = 0; j < kColumns; ++j) factor[j] = step[j] > 0 ? 1 / step[j] : 0;
    for (int k = 0; k < kInt4Group; ++k) {
      for (int j = 0; j < kColumns; ++j) {
        const float code = codes[k][j] = round_within((rows[k][j] - offset[j]) * factor[j], 0, 15);
        sum[j] += code;
        squares[j] += code * code;
        products[j] += code * (rows[k][j] - mean[j]);
      }
    }
    if (round == kRefinements) break;
    for (int j = 0; j < kColumns; ++j) {
      const float spread = squares[j] - sum[j] * sum[j] / kInt4Group;
      step[j] = spread > 0 ? nearest_bf16(products[j] / spread) : 0;
      offset[j] = nearest_bf16(mean[j] - step[j] * sum[j] / kInt4Group);
    }
  }
  for (int j = 0; j < count; ++j) {
    out.scales[int64_t{group} * out.outputs + first + j] =
        bits_of(step[j]) >> 16 | bits_of(offset[j]);
  }
  for (int k = 0; k < kInt4Group; k += 2) {
    uint8_t pairs[kColumns];
    for (int j = 0; j < kColumns; ++j) pairs[j] = codes[k][j] + 16 * codes[k + 1][j];
    std::memcpy(&out.codes[int64_t{group * kInt4Group + k} / 2 * out.outputs + first], pairs,
                count);
  }
}

}  // namespace

Quantized::Quantized(int bits, int inputs, int outputs)
    : bits(bits), depth(round_up(inputs, kRotationBlock)), outputs(outputs) {
  if (inputs > kMaxQuantizedInputs) {
    refuse("A quantised weight can have ", kMaxQuantizedInputs, " inputs, but one has ", inputs,
           ".");
  }
}

std::vector<int64_t> Quantized::scales_shape() const {
  return bits == 8 ? Shape{outputs} : Shape{depth / kInt4Group, outputs, 2};
}

void Quantized::fill_from(const fv_tensor& weight) {
  codes.resize(int64_t{depth} * bits / 8 * outputs);
  scales.resize(int64_t{bits == 8 ? 1 : depth / kInt4Group} * outputs);
  const int tasks = ceil_div(outputs, kColumns), threads = std::min(num_threads(), tasks);
  std::vector<float> scratch(size_t{kColumns} * depth * threads);
  parallel_for(threads, tasks, [&](int task, int thread) {
    Row* rows = reinterpret_cast<Row*>(scratch.data()) + size_t{1} * thread * depth;
    const int first = task * kColumns, count = std::min(kColumns, outputs - first);
    for (int k = 0; k < depth; ++k) {
      std::fill_n(rows[k], kColumns, 0.0f);
      if (k < weight.shape[0]) read_floats(weight, int64_t{k} * outputs + first, count, rows[k]);
      if ((k + 1) % kRotationBlock == 0) rotate(rows + k + 1 - kRotationBlock);
    }
    if (bits == 8) return quantize_int8(rows, first, count, *this);
    for (int group = 0; group < depth / kInt4Group; ++group) {
      quantize_int4_group(rows + group * kInt4Group, group, first, count, *this);
    }
  });
}

}  // namespace fused_vit
