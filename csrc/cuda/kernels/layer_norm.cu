// Residual, bias, layer norm and the next product's operand, in one pass with a block for each row.
#include <algorithm>

#include "base/arithmetic.h"
#include "cuda/kernels/activation.h"
#include "cuda/kernels/runtime.h"
#include "quant/rotation.h"

namespace fused_vit::cuda {
namespace {

constexpr int kStep = kWarp * kChunk;  // columns that a warp takes at once

constexpr int kMostWarps = 16;  // of a row

// Combines a value that each warp's lanes agree on. Each `round` has its own shared memory, so one
// barrier is enough.
template <class Combine>
FUSED_VIT_DEVICE float combine_warps(float value, int round, Combine combine) {
  if (blockDim.x == kWarp) return value;
  float* values = reinterpret_cast<float*>(shared_memory()) + round * kMostWarps;
  if (threadIdx.x % kWarp == 0) values[threadIdx.x / kWarp] = value;
  __syncthreads();
  value = values[0];
#pragma unroll 2
  for (unsigned warp = 1; warp < blockDim.x / kWarp; ++warp) value = combine(value, values[warp]);
  return value;
}

enum Round { kMeanRound, kVarianceRound, kPeakRound, kRounds };

FUSED_VIT_DEVICE float sum_row(float value, Round round) {
  return combine_warps(sum_lanes<kWarp>(value), round, [](float x, float y) { return x + y; });
}

FUSED_VIT_DEVICE float max_row(float value, Round round) {
  return combine_warps(max_lanes<kWarp>(value), round,
                       [](float x, float y) { return fmaxf(x, y); });
}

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

// A thread's chunks of a row. Values past the row's end are zero.
template <int Chunks>
struct Row {
  static FUSED_VIT_DEVICE int column(int c) { return (c * blockDim.x + threadIdx.x) * kChunk; }

  FUSED_VIT_DEVICE void read(const RowJob& job, int64_t source) {
#pragma unroll
    for (int c = 0; c < Chunks; ++c) {
      chunks[c] =
          job.in ? load(job.in, source * job.width + column(c), job.width - column(c)) : Chunk{};
    }
    if (!job.product.sums.data) return;
    constexpr int kPartsAtOnce = Chunks == 1 ? Product::kMostParts - 1 : 1;
#pragma unroll
    for (int c = 0; c < Chunks; ++c) {
      if (column(c) >= job.width) break;
      const Chunk product = load<kPartsAtOnce>(job.product, source, column(c));
#pragma unroll
      for (int i = 0; i < kChunk; ++i)
        chunks[c][i] += column(c) + i < job.width ? product[i] : 0.0f;
    }
  }

  FUSED_VIT_DEVICE void write(float* matrix, int64_t row, int width) const {
#pragma unroll
    for (int c = 0; c < Chunks; ++c)
      store(matrix, row * width + column(c), chunks[c], width - column(c));
  }

  // The variance is taken about the mean, since residual streams hold values in the thousands.
  FUSED_VIT_DEVICE void normalize(const RowJob& job) {
    float sum = 0, squares = 0;
#pragma unroll
    for (int i = 0; i < Chunks * kChunk; ++i) sum += chunks[i / kChunk][i % kChunk];
    const float mean = sum_row(sum, kMeanRound) / job.width;
#pragma unroll
    for (int i = 0; i < Chunks * kChunk; ++i) {
      float& value = chunks[i / kChunk][i % kChunk];
      value = column(i / kChunk) + i % kChunk < job.width ? value - mean : 0.0f;
      squares += value * value;
    }
    const float factor = rsqrtf(sum_row(squares, kVarianceRound) / job.width + job.epsilon);
#pragma unroll
    for (int c = 0; c < Chunks; ++c) {
      const Chunk weight = load(job.norm_weight, column(c), job.width - column(c)),
                  bias = load(job.norm_bias, column(c), job.width - column(c));
#pragma unroll
      for (int i = 0; i < kChunk; ++i) chunks[c][i] = chunks[c][i] * factor * weight[i] + bias[i];
    }
  }

  FUSED_VIT_DEVICE void quantize(const RowJob& job, int row) const {
    float peak = 1e-30f;
#pragma unroll
    for (int c = 0; c < Chunks; ++c) {
      // fmaxf drops NaN, but an infinite scale brings it back. After the rotation, one value shows
      // its whole block's.
      if (chunks[c][0] != chunks[c][0]) peak = INFINITY;
#pragma unroll
      for (int i = 0; i < kChunk; ++i) peak = fmaxf(peak, fabsf(chunks[c][i]));
    }
    peak = max_row(peak, kPeakRound);
    if (threadIdx.x == 0) job.row_scales[row] = peak / 127;
    const float factor = 127 / peak;
#pragma unroll
    for (int c = 0; c < Chunks; ++c) {
      if (column(c) < job.operand.width) store_int8(job.operand, row, column(c), chunks[c], factor);
    }
  }

  Chunk chunks[Chunks];
};

// The last rows come first: the kernel before has left those in L2, and the next wants the first.
template <int Chunks>
__global__ void __launch_bounds__(kMostWarps* kWarp, 2) rows_kernel(const RowJob job) {
  let_next_kernel_start();  // at once, since this kernel is too short to hide the next one's start
  // With few rows, no earlier block has brought these from memory.
  if (const int column = Row<Chunks>::column(0); Chunks == 1 && column < job.width) {
    if (job.norm_weight) prefetch(job.norm_weight + column), prefetch(job.norm_bias + column);
    if (const Epilogue& epilogue = job.product.epilogue; epilogue.scale)
      prefetch(epilogue.scale + column), prefetch(epilogue.bias + column);
  }
  const unsigned index = job.images * job.count - 1 - blockIdx.x;
  const int64_t source = int64_t{index / job.count} * job.stride + job.first + index % job.count;
  wait_for_previous_kernel();

  Row<Chunks> row;
  row.read(job, source);
  if (job.total) row.write(job.total, source, job.width);
  if (job.norm_weight) row.normalize(job);
  if (job.rotates) {
#pragma unroll
    for (int c = 0; c < Chunks; ++c) row.chunks[c] = rotate(row.chunks[c], threadIdx.x % kWarp);
  }
  if (job.out) row.write(job.out, index, job.width);
  if (job.operand.data && job.operand.type == Type::kInt8) return row.quantize(job, index);
#pragma unroll
  for (int c = 0; c < Chunks; ++c) {
    if (row.column(c) < job.operand.width) store(job.operand, index, row.column(c), row.chunks[c]);
  }
}

template <int Chunks>
void launch_rows(const RowJob& job, cudaStream_t stream) {
  Grid grid{dim3(job.images * job.count), ceil_div(job.width, Chunks * kStep) * kWarp,
            kRounds * kMostWarps * sizeof(float)};
  grid.overlaps = job.overlaps;
  launch(rows_kernel<Chunks>, grid, stream, job);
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
  // With few rows, latency counts, so each gets as many threads as it can use. With many, more
  // chunks for each thread make for fewer reductions.
  constexpr int kFewRows = 1024;
  static_assert(kMaxRowWidth <= 3 * kMostWarps * kStep);
  const int steps = ceil_div(job.width, kStep);
  if (steps == 1 || (job.images * job.count <= kFewRows && steps <= kMostWarps))
    return launch_rows<1>(job, stream);
  if (steps % 3 != 0 && steps <= 2 * kMostWarps) return launch_rows<2>(job, stream);
  launch_rows<3>(job, stream);
}

void run_mean(const MeanJob& job, cudaStream_t stream) {
  launch(mean_kernel, {dim3(job.images, ceil_div(job.width, kStep)), kWarp}, stream, job);
}

void run_row_function(const RowFunctionJob& job, cudaStream_t stream) {
  launch(row_function_kernel, {dim3(job.rows), kWarp}, stream, job);
}

}  // namespace fused_vit::cuda
