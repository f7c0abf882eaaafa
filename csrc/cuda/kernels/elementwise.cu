// Kernels that only move and convert values.
#include "base/arithmetic.h"
#include "cuda/kernels/activation.h"
#include "cuda/kernels/codes.h"
#include "cuda/kernels/runtime.h"

namespace fused_vit::cuda {
namespace {

constexpr int kThreads = 128;

__global__ void __launch_bounds__(kThreads) finish_kernel(const FinishJob job) {
  const int column = (blockIdx.y * kThreads + threadIdx.x) * kChunk;
  if (column < job.out.width)
    store(job.out, blockIdx.x, column, load(job.product, blockIdx.x, column));
}

__global__ void __launch_bounds__(kThreads) pack_kernel(const PackJob job) {
  const int output = blockIdx.y * kThreads + threadIdx.x, k = blockIdx.x * kChunk;
  if (output >= job.outputs) return;
  Chunk chunk;
#pragma unroll
  for (int i = 0; i < kChunk; ++i) chunk[i] = job.in[int64_t{k + i} * job.outputs + output];
  store(job.out, output, k, chunk);
}

// A thread takes 8 codes, which as they are stored are a pair from each of four chunks.
__global__ void __launch_bounds__(kThreads) widen_kernel(const WidenJob job) {
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int groups = job.out.width / 32;
  const unsigned group = index / 4, output = group / groups;
  if (output >= static_cast<unsigned>(job.outputs)) return;
  uint32_t pairs[4];
  if (job.bits == 8) {
    widen_codes(static_cast<const uint2*>(job.codes)[index], pairs);
  } else {
    widen_codes(static_cast<const uint32_t*>(job.codes)[index],
                job.group_scales[int64_t{group % groups} * job.outputs + output], pairs);
  }
#pragma unroll
  for (int i = 0; i < 4; ++i)
    static_cast<uint32_t*>(job.out.data)[int64_t{group} * 16 + 4 * i + index % 4] = pairs[i];
}

// Steps k and up of a patch's [channel][y][x].
FUSED_VIT_DEVICE Chunk gather(const EmbedJob& job, int64_t image, int patch, int k) {
  const int across = job.width / job.patch_size,
            depth = job.channels * job.patch_size * job.patch_size;
  const auto pixel = [&](int step) {
    const int line = step / job.patch_size;
    const int64_t y = (image * job.channels + line / job.patch_size) * job.height +
                      patch / across * job.patch_size + line % job.patch_size;
    return y * job.width + patch % across * job.patch_size + step % job.patch_size;
  };
  if (job.patch_size % kChunk == 0) return load(job.pixels, job.pixel_type, pixel(k), depth - k);
  Chunk chunk;
#pragma unroll
  for (int i = 0; i < kChunk; ++i)
    chunk[i] = k + i < depth ? load_one(job.pixels, job.pixel_type, pixel(k + i)) : 0.0f;
  return chunk;
}

__global__ void __launch_bounds__(kThreads) embed_kernel(const EmbedJob job) {
  const int64_t row = blockIdx.x;
  const int token = blockIdx.x % job.tokens, patch = token - job.prefix_tokens;
  for (int k = threadIdx.x * kChunk; k < job.patches.width; k += kThreads * kChunk) {
    store(job.patches, row, k,
          patch < 0 ? Chunk{} : gather(job, blockIdx.x / job.tokens, patch, k));
  }
  for (int column = threadIdx.x * kChunk; column < job.dim; column += kThreads * kChunk) {
    const int64_t index = int64_t{token} * job.dim + column;
    const int count = job.dim - column;
    Chunk start = job.positions ? load(job.positions, job.position_type, index, count) : Chunk{};
    if (patch < 0) {
      const Chunk prefix = load(job.prefix, index, count);
#pragma unroll
      for (int i = 0; i < kChunk; ++i) start[i] += prefix[i];
    }
    store(job.start, row * job.dim + column, start, count);
  }
}

__global__ void pause_kernel(const unsigned nanoseconds) { __nanosleep(nanoseconds); }

}  // namespace

void run_pause(cudaStream_t stream) { launch(pause_kernel, {dim3(1), kWarp}, stream, 200'000u); }

void run_finish(const FinishJob& job, cudaStream_t stream) {
  launch(finish_kernel, {dim3(job.rows, ceil_div(job.out.width, kThreads * kChunk)), kThreads},
         stream, job);
}

void run_pack(const PackJob& job, cudaStream_t stream) {
  launch(pack_kernel, {dim3(job.out.width / kChunk, ceil_div(job.outputs, kThreads)), kThreads},
         stream, job);
}

void run_widen(const WidenJob& job, cudaStream_t stream) {
  const int64_t chunks = int64_t{job.outputs} * job.out.width / kChunk;
  launch(widen_kernel, {dim3(ceil_div(chunks, int64_t{kThreads})), kThreads}, stream, job);
}

void run_embed(const EmbedJob& job, cudaStream_t stream) {
  launch(embed_kernel, {dim3(job.images * job.tokens), kThreads}, stream, job);
}

}  // namespace fused_vit::cuda
