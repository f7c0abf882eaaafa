// Residual, bias, layer norm and the next product's operand, in one pass with a warp for each row.
#include <algorithm>

#include "base/arithmetic.h"
#include "cuda/kernels/activation.h"
#include "cuda/kernels/runtime.h"
#include "quant/rotation.h"

namespace fused_vit::cuda {
namespace {

constexpr int kStep = kWarp * kChunk;  // columns that a warp takes at once

// A lane's chunks between sweeps over the row: [step][half][lane], which no other lane touches.
class Stash {
 public:
  FUSED_VIT_DEVICE explicit Stash(int steps)
      : memory_(reinterpret_cast<float4*>(shared_memory()) +
                threadIdx.x / kWarp * steps * 2 * kWarp + threadIdx.x % kWarp) {}

  FUSED_VIT_DEVICE Chunk get(int step) const {
    return join_halves(memory_[2 * step * kWarp], memory_[(2 * step + 1) * kWarp]);
  }
  FUSED_VIT_DEVICE void put(int step, const Chunk& chunk) const {
    memory_[2 * step * kWarp] = half_of(chunk, 0);
    memory_[(2 * step + 1) * kWarp] = half_of(chunk, 1);
  }

 private:
  float4* memory_;
};

// A block of 64 is the chunks of 8 neighbouring lanes.
FUSED_VIT_DEVICE Chunk rotate(Chunk chunk, int lane) {
#pragma unroll
  for (int i = 0; i < kChunk; ++i) chunk[i] *= rotation_sign(lane % 8 * kChunk + i);
#pragma unroll
  for (int distance = 1; distance < kChunk; distance *= 2) {
    Chunk butterfly;
#pragma unroll
    for (int i = 0; i < kChunk; ++i)
      butterfly[i] = chunk[i ^ distance] + (i & distance ? -chunk[i] : chunk[i]);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      chunk[i] = __shfl_xor_sync(kAllLanes, butterfly[i], distance) +
                 (lane & distance ? -butterfly[i] : butterfly[i]);
    }
  }
  return chunk;
}

FUSED_VIT_DEVICE void store_int8(const Matrix& matrix, int64_t row, int column, const Chunk& chunk,
                                 float factor) {
  uint32_t words[2] = {};
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    words[i / 4] |= (static_cast<uint32_t>(__float2int_rn(chunk[i] * factor)) & 0xff) << i % 4 * 8;
  }
  *reinterpret_cast<uint2*>(static_cast<int8_t*>(matrix.data) + row * matrix.width + column) = {
      words[0], words[1]};
}

__global__ void __launch_bounds__(128) rows_kernel(const RowJob job) {
  const int lane = threadIdx.x % kWarp;
  const int row = blockIdx.x * (blockDim.x / kWarp) + threadIdx.x / kWarp;
  if (row >= job.images * job.count) return;
  const int64_t source = int64_t{row / job.count} * job.stride + job.first + row % job.count;
  const int steps = (job.width + kStep - 1) / kStep;
  const Stash stash(steps);

  float sum = 0;
  for (int step = 0, column = lane * kChunk; step < steps; ++step, column += kStep) {
    const int count = job.width - column;
    Chunk chunk{};
    if (job.in) chunk = load(job.in, source * job.width + column, count);
    if (job.product.sums.data && count > 0) {
      const Chunk product = load(job.product, source, column);
#pragma unroll
      for (int i = 0; i < kChunk; ++i) chunk[i] += i < count ? product[i] : 0.0f;
    }
    if (job.total) store(job.total, source * job.width + column, chunk, count);
    stash.put(step, chunk);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) sum += chunk[i];
  }

  // The variance is taken about the mean, since residual streams hold values in the thousands.
  float mean = 0, factor = 1;
  if (job.norm_weight) {
    mean = sum_lanes<kWarp>(sum) / job.width;
    float squares = 0;
    for (int step = 0, column = lane * kChunk; step < steps; ++step, column += kStep) {
      const Chunk chunk = stash.get(step);
#pragma unroll
      for (int i = 0; i < kChunk; ++i)
        squares += column + i < job.width ? (chunk[i] - mean) * (chunk[i] - mean) : 0.0f;
    }
    factor = rsqrtf(sum_lanes<kWarp>(squares) / job.width + job.epsilon);
  }

  const bool quantizes = job.operand.data && job.operand.type == Type::kInt8;
  float peak = 1e-30f, poison = 0;
  for (int step = 0, column = lane * kChunk; step < steps; ++step, column += kStep) {
    const int count = job.width - column;
    Chunk chunk = stash.get(step);
    if (job.norm_weight) {
      const Chunk weight = load(job.norm_weight, column, count),
                  bias = load(job.norm_bias, column, count);
#pragma unroll
      for (int i = 0; i < kChunk; ++i) chunk[i] = (chunk[i] - mean) * factor * weight[i] + bias[i];
    }
    if (job.rotates) chunk = rotate(chunk, lane);
    if (job.out) store(job.out, int64_t{row} * job.width + column, chunk, count);
    if (quantizes) {
      stash.put(step, chunk);
      poison +=
          chunk[0] * 0;  // fmaxf drops NaN; after the rotation one value shows its whole block's
#pragma unroll
      for (int i = 0; i < kChunk; ++i) peak = fmaxf(peak, fabsf(chunk[i]));
    } else if (column < job.operand.width) {
      store(job.operand, row, column, chunk);
    }
  }
  if (!quantizes) return;

  peak = max_lanes<kWarp>(peak);
  poison = sum_lanes<kWarp>(poison);
  if (lane == 0) job.row_scales[row] = peak / 127 + poison;
  for (int step = 0, column = lane * kChunk; column < job.operand.width; ++step, column += kStep) {
    store_int8(job.operand, row, column, stash.get(step), 127 / peak);
  }
}

__global__ void __launch_bounds__(kWarp) mean_kernel(const MeanJob job) {
  const int column = blockIdx.y * kStep + threadIdx.x * kChunk, count = job.width - column;
  const int64_t image = blockIdx.x;
  Chunk mean{};
#pragma unroll 4
  for (int token = 0; token < job.count; ++token) {
    const Chunk chunk =
        load(job.in, (image * job.stride + job.first + token) * job.width + column, count);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) mean[i] += chunk[i];
  }
#pragma unroll
  for (int i = 0; i < kChunk; ++i) mean[i] /= job.count;
  store(job.out, image * job.width + column, mean, count);
}

// A warp for each row. A head has one or two rows for each image, so this is never a bottleneck.
__global__ void __launch_bounds__(kWarp) row_function_kernel(const RowFunctionJob job) {
  const int64_t start = int64_t{blockIdx.x} * job.width;
  const float* row = job.in + start;
  float squares = 0;
  for (int column = threadIdx.x; column < job.width; column += kWarp)
    squares += row[column] * row[column];
  squares = sum_lanes<kWarp>(squares);
  for (int column = threadIdx.x; column < job.width; column += kWarp)
    job.out[start + column] = job.function(row, job.other + start, column, squares);
}

}  // namespace

void run_rows(const RowJob& job, cudaStream_t stream) {
  const size_t warp_bytes = round_up(job.width, kStep) * sizeof(float);
  const int warps = static_cast<int>(std::min<size_t>(4, kDefaultSharedBytes / warp_bytes));
  launch(rows_kernel,
         {dim3(ceil_div(job.images * job.count, warps)), warps * kWarp, warps * warp_bytes}, stream,
         job);
}

void run_mean(const MeanJob& job, cudaStream_t stream) {
  launch(mean_kernel, {dim3(job.images, ceil_div(job.width, kStep)), kWarp}, stream, job);
}

void run_row_function(const RowFunctionJob& job, cudaStream_t stream) {
  launch(row_function_kernel, {dim3(job.rows), kWarp}, stream, job);
}

}  // namespace fused_vit::cuda
