// Attention in plain float32 FMAs: for fp32 on every card, and for all precisions before sm_80.
#include "cuda/kernels/attention.h"
#include "cuda/kernels/runtime.h"

namespace fused_vit::cuda {
namespace {

constexpr int kTeam = 4;  // lanes that share a query; each holds every fourth chunk of its channels
constexpr int kThreads = 128, kQueries = kThreads / kTeam;
constexpr int kKeys = 32;    // in shared memory at a time
constexpr int kRunKeys = 8;  // between two rescalings of the sums

using Block = HeadBlock<kQueries>;

template <int Chunks>
__global__ void __launch_bounds__(kThreads) attention_fma_kernel(const AttentionJob job) {
  constexpr int kChannels = Chunks * kTeam * kChunk;
  const Block block(job);
  const int query = block.first_query + threadIdx.x / kTeam,
            first_channel = threadIdx.x % kTeam * kChunk;
  const int head_stride = padded_head_size(job.head_size);
  const auto fetch = [&](int part, int token, int channel) {
    if (token >= job.keys || channel >= head_stride) return Chunk{};
    return load(job.qkv, block.image * job.keys + token,
                (part * job.heads + block.head) * head_stride + channel);
  };
  // [keys | values][key][chunk]. Every other team's worth has its halves swapped, so that the same
  // half of 8 neighbouring chunks covers all banks.
  const auto shared_half = [](int chunk, int half) -> float4& {
    return reinterpret_cast<float4*>(shared_memory())[2 * chunk + (half ^ (chunk / kTeam % 2))];
  };
  const auto shared_chunk = [&](int row, int c) {
    const int chunk = (row * Chunks + c) * kTeam + threadIdx.x % kTeam;
    return join_halves(shared_half(chunk, 0), shared_half(chunk, 1));
  };

  Chunk q[Chunks], output[Chunks] = {};
#pragma unroll
  for (int c = 0; c < Chunks; ++c) q[c] = fetch(0, query, c * kTeam * kChunk + first_channel);
  Peak peak;
  float total = 0;
  for (int first_key = 0; first_key < job.keys; first_key += kKeys) {
    __syncthreads();
    for (int i = threadIdx.x * kChunk; i < 2 * kKeys * kChannels; i += kThreads * kChunk) {
      const int row = i / kChannels;
      const Chunk chunk = fetch(1 + row / kKeys, first_key + row % kKeys, i % kChannels);
      shared_half(i / kChunk, 0) = half_of(chunk, 0);
      shared_half(i / kChunk, 1) = half_of(chunk, 1);
    }
    __syncthreads();
#pragma unroll 1
    for (int run = 0; run < kKeys && first_key + run < job.keys; run += kRunKeys) {
      float scores[kRunKeys], highest = peak.value;
#pragma unroll
      for (int j = 0; j < kRunKeys; ++j) {
        float product = 0;
#pragma unroll
        for (int c = 0; c < Chunks; ++c) {
          const Chunk k = shared_chunk(run + j, c);
#pragma unroll
          for (int i = 0; i < kChunk; ++i) product += q[c][i] * k[i];
        }
        scores[j] = block.score(job, query, first_key + run + j, sum_lanes<kTeam>(product));
        highest = fmaxf(highest, scores[j]);
      }
      const float rescale = peak.raise_to(highest);
      total *= rescale;
#pragma unroll
      for (int i = 0; i < Chunks * kChunk; ++i) output[i / kChunk][i % kChunk] *= rescale;
#pragma unroll
      for (int j = 0; j < kRunKeys; ++j) {
        const float weight = exp2_fast(scores[j] - peak.value);
        total += weight;
#pragma unroll
        for (int c = 0; c < Chunks; ++c) {
          const Chunk v = shared_chunk(kKeys + run + j, c);
#pragma unroll
          for (int i = 0; i < kChunk; ++i) output[c][i] += weight * v[i];
        }
      }
    }
  }
  const float factor = 1 / total;
#pragma unroll
  for (int c = 0; c < Chunks; ++c) {
#pragma unroll
    for (int i = 0; i < kChunk; ++i) output[c][i] *= factor;
    block.store_channels(job, query, c * kTeam * kChunk + first_channel, output[c]);
  }
}

template <int Chunks = 1>
void launch_attention(const AttentionJob& job, cudaStream_t stream) {
  constexpr int kChannels = Chunks * kTeam * kChunk;
  if constexpr (kChannels < kMaxHeadSize) {
    if (job.head_size > kChannels) return launch_attention<Chunks + 1>(job, stream);
  }
  launch(attention_fma_kernel<Chunks>,
         {Block::grid(job), kThreads, 2 * kKeys * kChannels * sizeof(float)}, stream, job);
}

}  // namespace

void run_attention_fma(const AttentionJob& job, cudaStream_t stream) {
  launch_attention(job, stream);
}

}  // namespace fused_vit::cuda
