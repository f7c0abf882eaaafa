// What the kernels take, and the host functions that launch them.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "base/activation.h"
#include "base/checksum.h"
#include "base/row_function.h"

namespace fused_vit::cuda {

// Widths of operands and products are padded to this with zeros: whole rotation blocks, whole
// tiles of the depth, and rows that start on a cache line.
constexpr int kWidthMultiple = 64;
// A row that is normalised or rotated waits in the registers of one block.
constexpr int kMaxRowWidth = 12288;

enum class Type { kFloat32, kFloat16, kBfloat16, kInt8, kInt32 };

constexpr size_t size_of(Type type) {
  return type == Type::kInt8 ? 1 : type == Type::kFloat16 || type == Type::kBfloat16 ? 2 : 4;
}

// Row-major [rows][planes][width]. With several planes, each holds the values rounded to bfloat16,
// but for `low_plane`, which holds what that misses. So one plain product of [low | high | high]
// and [high | low | high] has the three terms of bf16x3. The small ones come first, because tensor
// cores truncate the running sum at each step.
struct Matrix {
  void* data;
  Type type;
  int width;
  int planes = 1;
  int low_plane = 1;

  __host__ __device__ int stride() const { return planes * width; }
  size_t bytes(size_t rows) const { return rows * stride() * size_of(type); }
};

// value = activation(sum * row_scales[row] * scale[column] + bias[column]). Each part is optional;
// `scale` and `bias` come together.
struct Epilogue {
  const float* row_scales = nullptr;
  const float* scale = nullptr;
  const float* bias = nullptr;
  bool activates = false;
  Activation activation = Activation::kGelu;
};

struct Product {
  Matrix sums{};  // null data: no product
  Epilogue epilogue{};
  // Where the depth was split, each part has left float32 sums of `part_rows` rows.
  static constexpr int kMostParts = 4;
  int parts = 1, part_rows = 0;
};

// One pass over `count` rows, from `first`, of each image's `stride`:
//     total = in + product;   out or operand = rotate(norm(total))
// `in`, `product` and `total` have every row. The rest have only those of the pass.
struct RowJob {
  int images, first, count, stride, width;
  const float* in = nullptr;
  Product product{};
  float* total = nullptr;
  const float* norm_weight = nullptr;
  const float* norm_bias = nullptr;
  float epsilon = 0;
  float* out = nullptr;
  Matrix operand{};
  bool rotates = false;
  float* row_scales = nullptr;  // written for an int8 operand
  bool overlaps = false;        // as in Grid
};
void run_rows(const RowJob& job, cudaStream_t stream);

// out[image] = the mean of `count` rows, from `first`, of each image's `stride`
struct MeanJob {
  const float* in;
  float* out;
  int images, first, count, stride, width;
};
void run_mean(const MeanJob& job, cudaStream_t stream);

// out = function(in, other), all of [rows][width]
struct RowFunctionJob {
  RowFunction function;
  const float* in;
  const float* other;
  float* out;
  int rows, width;
};
void run_row_function(const RowFunctionJob& job, cudaStream_t stream);

// out = epilogue(sums), which may be in place.
struct FinishJob {
  Product product;
  Matrix out;
  int rows;
};
void run_finish(const FinishJob& job, cudaStream_t stream);

// patches = each token's pixels, or zeros for a prefix token; start = positions + prefix.
struct EmbedJob {
  const void* pixels;
  const void* positions;  // may be null
  Type pixel_type, position_type;
  const float* prefix;
  int images, tokens, prefix_tokens, dim;
  int channels, height, width, patch_size;
  Matrix patches;
  float* start;
};
void run_embed(const EmbedJob& job, cudaStream_t stream);

// Weights as the right operand: [outputs][depth], from floats of [depth][outputs].
struct PackJob {
  const float* in;
  Matrix out;
  int outputs;
};
void run_pack(const PackJob& job, cudaStream_t stream);

// out = epilogue(left * weights^T), for `left` of 16 or 8 bits, on sm_80 and newer.
struct GemmJob {
  Matrix left;
  const void* weights;  // [outputs][depth]; codes that are to be widened, in an order given below
  int bits;             // of a weight
  const uint32_t* group_scales;  // 4 bits: [depth / 32][outputs], as in Quantized
  int rows;
  Epilogue epilogue;
  Matrix out;
};
void run_gemm(const GemmJob& job, bool large_tiles, cudaStream_t stream);

// out = the codes of a GemmJob's weights as float16, [outputs][depth]
struct WidenJob {
  const void* codes;
  int bits;
  const uint32_t* group_scales;
  Matrix out;
  int outputs;
};
void run_widen(const WidenJob& job, cudaStream_t stream);

// Within 32 steps of the depth, so that the 8 codes that one lane feeds to mma lie together.
constexpr int code_position(int k) { return k / 32 * 32 + k % 8 / 2 * 8 + k % 32 / 8 * 2 + k % 2; }

// The same for 4 bits, but with the two codes of each pair in the two halves of their word.
constexpr int nibble_position(int k) {
  const int position = code_position(k);
  return position / 8 * 8 + position % 2 * 4 + position % 8 / 2;
}

// The head size that attention is compiled for. Q, K and V come padded to it with zeros.
__host__ __device__ constexpr int padded_head_size(int size) {
  return size <= 32 ? 32 : size <= 64 ? 64 : size <= 80 ? 80 : size <= 96 ? 96 : 128;
}

struct AttentionJob {
  Matrix qkv;  // [images * keys][q | k | v][head][padded channel]; one plane, or high and low
  Matrix out;  // [images * queries][head][channel]
  int images, queries, keys, heads, head_size;
  float scale;
  const float* score_bias;  // null, or [heads, keys, keys]
};
void run_attention(const AttentionJob& job, cudaStream_t stream);  // 16-bit qkv, sm_80 and newer
void run_attention_fma(const AttentionJob& job, cudaStream_t stream);  // any qkv of one plane

// Keeps the stream busy for about a tenth of a millisecond.
void run_pause(cudaStream_t stream);

// Adds each span's checksum to its sum. The spans travel as the kernel's arguments, which may have
// 4 KB, so nothing is allocated and a graph can capture it.
struct ChecksumJob {
  static constexpr int kMostSpans = 192;
  Bytes spans[kMostSpans];
  int count;
  uint64_t* sums;
};
void run_checksum(const ChecksumJob& job, cudaStream_t stream);

// Fills `output` with NaN, unless the sums add up to `total`.
struct SpoilJob {
  const uint64_t* sums;
  int count;
  uint64_t total;
  float* output;
  int64_t output_count;
};
void run_spoil(const SpoilJob& job, cudaStream_t stream);

}  // namespace fused_vit::cuda
