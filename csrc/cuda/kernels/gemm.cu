// A pipelined tensor-core product, whose epilogue writes the next operand straight from registers.
#include "base/arithmetic.h"
#include "cuda/kernels/activation.h"
#include "cuda/kernels/codes.h"
#include "cuda/kernels/runtime.h"

namespace fused_vit::cuda {
namespace {

constexpr int kStages = 4;  // three stages in flight cover the latency of global memory
constexpr int kWarpColumns = 32, kColumnTiles = kWarpColumns / 8;

// Two rows of warps, each warp with RowTiles x 4 mma tiles. Weights of fewer Bits than an Element
// are widened to it.
template <class Element, int Bits, int RowTiles, int WarpsAcross>
struct Gemm {
  // Of one stage: two mma steps, and one group of int4 codes.
  static constexpr int kDepth = 64 / sizeof(Element);
  static constexpr int kRows = 2 * RowTiles * 16, kColumns = WarpsAcross * kWarpColumns;
  static constexpr int kThreads = 2 * WarpsAcross * kWarp;
  static constexpr int kLeftPieces = 4,
                       kRightPieces = kDepth * Bits / 8 / 16;  // of 16 bytes, in a row
  static constexpr int kLeftBytes = kRows * kLeftPieces * 16;
  static constexpr int kStageBytes = kLeftBytes + kColumns * kRightPieces * 16;

  // Rows of 64 bytes are swizzled, so that the same piece of 8 rows covers all 32 banks.
  template <int Pieces>
  static FUSED_VIT_DEVICE int offset(int row, int piece) {
    return (row * Pieces + (Pieces == 4 ? piece ^ (row / 2 % 4) : piece)) * 16;
  }

  // mma gives a lane two neighbouring columns of each of its four tiles. Loading the weights in
  // this order makes those one chunk.
  static FUSED_VIT_DEVICE int column_at(int position) {
    return position / kWarpColumns * kWarpColumns + position % 8 / 2 * kChunk +
           position % kWarpColumns / 8 * 2 + position % 2;
  }

  // Past either edge the last row or column is repeated: those results are dropped. Offsets within
  // a tile fit 32 bits, which keeps the large tiles within 128 registers.
  static FUSED_VIT_DEVICE void fetch(const GemmJob& job, int step) {
    const int depth = job.left.stride();
    if (step * kDepth < depth) {
      char* stage = shared_memory() + step % kStages * kStageBytes;
      const int first_row = blockIdx.y * kRows, first_column = blockIdx.x * kColumns;
      const unsigned row_bytes = depth * sizeof(Element), column_bytes = depth * Bits / 8;
      const char* left = static_cast<const char*>(job.left.data) + size_t{row_bytes} * first_row +
                         step * kLeftPieces * 16;
      const char* right = static_cast<const char*>(job.weights) +
                          size_t{column_bytes} * first_column + step * kRightPieces * 16;
#pragma unroll
      for (int first = 0; first < kRows * kLeftPieces; first += kThreads) {
        const int i = first + threadIdx.x, piece = i % kLeftPieces;
        const int row = min(i / kLeftPieces, job.rows - 1 - first_row);
        copy_async(stage + offset<kLeftPieces>(i / kLeftPieces, piece),
                   left + (row * row_bytes + piece * 16), true);
      }
#pragma unroll
      for (int first = 0; first < kColumns * kRightPieces; first += kThreads) {
        const int i = first + threadIdx.x, piece = i % kRightPieces;
        if (kColumns * kRightPieces < kThreads && i >= kColumns * kRightPieces) break;
        const int column = min(column_at(i / kRightPieces), job.out.width - 1 - first_column);
        copy_async(stage + kLeftBytes + offset<kRightPieces>(i / kRightPieces, piece),
                   right + (column * column_bytes + piece * 16), true);
      }
    }
    commit_copies();  // even an empty one, so that the count to wait for stays the same
  }

  // Both mma steps of the 8 columns from `position`.
  static FUSED_VIT_DEVICE void load_right(const GemmJob& job, const char* right, int step,
                                          int position, uint32_t (&b)[4]) {
    const int lane = threadIdx.x % kWarp;
    if constexpr (Bits == 8 * sizeof(Element)) {
      load_matrices(b, right + offset<kRightPieces>(position + lane % 8, lane / 8));
    } else if constexpr (Bits == 8) {
      widen_codes(reinterpret_cast<const uint2*>(right + position * kRightPieces * 16)[lane], b);
    } else {
      const int column = blockIdx.x * kColumns + column_at(position + lane / 4);
      widen_codes(
          reinterpret_cast<const uint32_t*>(right + position * kRightPieces * 16)[lane],
          column < job.out.width ? job.group_scales[int64_t{step} * job.out.width + column] : 0, b);
    }
  }

  static FUSED_VIT_DEVICE void run(const GemmJob& job) {
    const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
    const int warp_row = warp / WarpsAcross * RowTiles * 16,
              warp_column = warp % WarpsAcross * kWarpColumns;
    std::conditional_t<sizeof(Element) == 1, int32_t, float> sums[RowTiles][kColumnTiles][4] = {};

#pragma unroll
    for (int step = 0; step < kStages - 1; ++step) fetch(job, step);
#pragma unroll 1
    for (int step = 0; step * kDepth < job.left.stride(); ++step) {
      wait_for_copies<kStages - 2>();
      __syncthreads();  // this step has landed for all, and all are done with the stage to refill
      fetch(job, step + kStages - 1);
      const char* left = shared_memory() + step % kStages * kStageBytes;
      uint32_t b[kColumnTiles][4];
#pragma unroll
      for (int j = 0; j < kColumnTiles; ++j)
        load_right(job, left + kLeftBytes, step, warp_column + 8 * j, b[j]);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
#pragma unroll
        for (int i = 0; i < RowTiles; ++i) {
          uint32_t a[4];
          load_matrices(
              a, left + offset<kLeftPieces>(warp_row + 16 * i + lane % 16, 2 * half + lane / 16));
#pragma unroll
          for (int j = 0; j < kColumnTiles; ++j)
            mma<Element>(sums[i][j], a, b[j][2 * half], b[j][2 * half + 1]);
        }
      }
    }

    const int column = blockIdx.x * kColumns + warp_column + lane % 4 * kChunk;
    if (column >= job.out.width) return;
    const ColumnEpilogue epilogue(job.epilogue, column);
#pragma unroll
    for (int i = 0; i < 2 * RowTiles; ++i) {
      const int row = blockIdx.y * kRows + warp_row + 8 * i + lane / 4;
      Chunk chunk;
#pragma unroll
      for (int c = 0; c < kChunk; ++c) chunk[c] = sums[i / 2][c / 2][i % 2 * 2 + c % 2];
      if (row < job.rows) store(job.out, row, column, epilogue(row, chunk));
    }
  }
};

// Two blocks on a multiprocessor, so that one multiplies while the other waits at a barrier.
template <class Tiling>
__global__ void __launch_bounds__(Tiling::kThreads, 2) gemm_kernel(const GemmJob job) {
  Tiling::run(job);
}

template <class Tiling>
void launch_tiles(const GemmJob& job, cudaStream_t stream) {
  const dim3 blocks(ceil_div(job.out.width, Tiling::kColumns), ceil_div(job.rows, Tiling::kRows));
  launch(gemm_kernel<Tiling>, {blocks, Tiling::kThreads, kStages * Tiling::kStageBytes}, stream,
         job);
}

// 128x128 tiles read the least. 64x64 tiles make enough blocks out of a single image.
template <class Element, int Bits>
void launch_gemm(const GemmJob& job, bool large_tiles, cudaStream_t stream) {
  if (large_tiles) return launch_tiles<Gemm<Element, Bits, 4, 4>>(job, stream);
  launch_tiles<Gemm<Element, Bits, 2, 2>>(job, stream);
}

}  // namespace

void run_gemm(const GemmJob& job, bool large_tiles, cudaStream_t stream) {
  if (job.left.type == Type::kInt8) return launch_gemm<int8_t, 8>(job, large_tiles, stream);
  if (job.bits == 4) return launch_gemm<__half, 4>(job, large_tiles, stream);
  if (job.bits == 8) return launch_gemm<__half, 8>(job, large_tiles, stream);
  if (job.left.type == Type::kFloat16) return launch_gemm<__half, 16>(job, large_tiles, stream);
  launch_gemm<__nv_bfloat16, 16>(job, large_tiles, stream);
}

}  // namespace fused_vit::cuda
