// Kernels that tell whether weights in a GPU's memory have changed.
#include "cuda/kernels/chunk.h"
#include "cuda/kernels/runtime.h"

namespace fused_vit::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kBlocksPerSpan = 32;  // with a model's dozens of matrices, enough to fill any GPU

// One row of the grid for each span. A thread takes whole blocks of it, two cache lines each.
__global__ void __launch_bounds__(kThreads) checksum_kernel(const ChecksumJob job) {
  const Bytes span = job.spans[blockIdx.y];
  unsigned long long sum = 0;
  for (size_t start = (blockIdx.x * kThreads + threadIdx.x) * kChecksumBlock; start < span.size;
       start += kBlocksPerSpan * kThreads * kChecksumBlock) {
    sum += checksum_of_block(span, start);
  }
  if (sum != 0) atomicAdd(reinterpret_cast<unsigned long long*>(job.sums + blockIdx.y), sum);
}

// One block is enough: it has more to do only if a weight has changed.
__global__ void __launch_bounds__(kThreads) spoil_kernel(const SpoilJob job) {
  uint64_t total = 0;
  for (int i = 0; i < job.count; ++i) total += job.sums[i];
  if (total == job.total) return;
  for (int64_t i = threadIdx.x; i < job.output_count; i += kThreads)
    job.output[i] = bit_cast<float>(0x7fc00000);
}

}  // namespace

void run_checksum(const ChecksumJob& job, cudaStream_t stream) {
  launch(checksum_kernel, {dim3(kBlocksPerSpan, job.count), kThreads}, stream, job);
}

void run_spoil(const SpoilJob& job, cudaStream_t stream) {
  launch(spoil_kernel, {dim3(1), kThreads}, stream, job);
}

}  // namespace fused_vit::cuda
