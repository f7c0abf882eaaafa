// Attention on tensor cores, with an online softmax. It reads packed QKV and writes [token][head]
// [channel]; scores live only in registers. With two planes, each product is three, as in bf16x3.
#include "cuda/attention.h"
#include "cuda/runtime.h"

namespace fused_vit::cuda {
namespace {

constexpr int kWarps = 4, kThreads = kWarps * kWarp, kQueries = 16 * kWarps;

template <class Half, int Planes, int Channels>
struct Attention {
  static constexpr int kKeys = 64 / Planes;  // in one stage
  static constexpr int kPieces = Channels / kChunk;
  // An odd number of 16-byte pieces, so that the same piece of 8 rows covers all 32 banks.
  static constexpr int kRowBytes = (kPieces + 1) * 16;
  // A stage is [keys | values][plane][key]. The queries pass through the second before it is
  // needed.
  static constexpr int kPlaneBytes = kKeys * kRowBytes, kStageBytes = 2 * Planes * kPlaneBytes;
  static constexpr int kSharedBytes = 2 * kStageBytes;
  static constexpr int kOutStride = Channels + 8;  // floats; rows g and g + 1 are 8 banks apart
  static_assert(Planes * kQueries * kRowBytes <= kStageBytes &&
                kQueries * kOutStride * 4 <= kSharedBytes);

  using Block = HeadBlock<kQueries>;

  // [plane][Rows] of q, k or v, with zeros past this image's tokens.
  template <int Rows>
  static FUSED_VIT_DEVICE void fetch(const AttentionJob& job, const Block& block, int part,
                                     int first_token, char* to) {
    const uint16_t* head = static_cast<const uint16_t*>(job.qkv.data) +
                           block.image * job.keys * job.qkv.stride() +
                           (part * job.heads + block.head) * Channels;
#pragma unroll 1
    for (int i = threadIdx.x; i < Planes * Rows * kPieces; i += kThreads) {
      const int piece = i % kPieces, row = i / kPieces, token = first_token + row % Rows;
      const bool valid = token < job.keys;
      const int64_t index = int64_t{valid ? token : 0} * job.qkv.stride() +
                            row / Rows * job.qkv.width + piece * kChunk;
      copy_async(to + row * kRowBytes + piece * 16, head + index, valid);
    }
  }

  static FUSED_VIT_DEVICE void fetch_stage(const AttentionJob& job, const Block& block, int step) {
    char* stage = shared_memory() + step % 2 * kStageBytes;
    fetch<kKeys>(job, block, 1, step * kKeys, stage);
    fetch<kKeys>(job, block, 2, step * kKeys, stage + Planes * kPlaneBytes);
    commit_copies();
  }

  // Two neighbouring tiles of sums += a * b, leaving out the product of the low planes.
  static FUSED_VIT_DEVICE void multiply(float (&first)[4], float (&second)[4],
                                        const uint32_t (&a)[Planes][4],
                                        const uint32_t (&b)[Planes][4]) {
#pragma unroll
    for (int term = 2 * Planes - 2; term >= 0; --term) {
      mma<Half>(first, a[term % 2], b[term / 2][0], b[term / 2][1]);
      mma<Half>(second, a[term % 2], b[term / 2][2], b[term / 2][3]);
    }
  }

  // A lane's state, for rows lane / 4 and 8 further on of its warp's 16 queries.
  uint32_t q[Channels / 16][Planes][4];
  float mixed[Channels / 8][4] = {};
  Peak peak[2];
  float total[2] = {};

  // Keys go 16 at a time, and those past the end are skipped: 197 cost as much as 208, not 256.
  FUSED_VIT_DEVICE void attend(const AttentionJob& job, const Block& block, int first_query,
                               int first_key, const char* stage) {
    const int lane = threadIdx.x % kWarp;
    float scores[kKeys / 8][4] = {};
#pragma unroll
    for (int tile = 0; tile < kKeys / 16; ++tile) {
      if (first_key + 16 * tile >= job.keys) break;
      const char* row =
          stage + (16 * tile + lane / 16 * 8 + lane % 8) * kRowBytes + lane / 8 % 2 * 16;
#pragma unroll
      for (int c = 0; c < Channels / 16; ++c) {
        uint32_t k[Planes][4];
#pragma unroll
        for (int plane = 0; plane < Planes; ++plane)
          load_matrices(k[plane], row + plane * kPlaneBytes + 32 * c);
        multiply(scores[2 * tile], scores[2 * tile + 1], q[c], k);
      }
    }

#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float highest = peak[r].value;
#pragma unroll
      for (int j = 0; j < kKeys / 4; ++j) {
        float& score = scores[j / 2][2 * r + j % 2];
        score = block.score(job, first_query + 8 * r + lane / 4,
                            first_key + j / 2 * 8 + lane % 4 * 2 + j % 2, score);
        highest = fmaxf(highest, score);
      }
      const float fade = peak[r].raise_to(max_lanes<4>(highest));
      total[r] *= fade;
#pragma unroll
      for (int j = 0; j < Channels / 4; ++j) mixed[j / 2][2 * r + j % 2] *= fade;
#pragma unroll
      for (int j = 0; j < kKeys / 4; ++j) {
        float& score = scores[j / 2][2 * r + j % 2];
        total[r] += score = exp2_fast(score - peak[r].value);
      }
    }

#pragma unroll
    for (int tile = 0; tile < kKeys / 16; ++tile) {
      if (first_key + 16 * tile >= job.keys) break;
      uint32_t weights[Planes][4];  // two tiles of sums are laid out as one left operand
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float* pair = &scores[2 * tile + i / 2][i % 2 * 2];
        weights[0][i] = narrow<Half>(pair[0], pair[1]);
        if constexpr (Planes == 2) weights[1][i] = narrow_rest(pair[0], pair[1], weights[0][i]);
      }
      const char* row =
          stage + Planes * kPlaneBytes + (16 * tile + lane % 16) * kRowBytes + lane / 16 * 16;
#pragma unroll
      for (int c = 0; c < Channels / 16; ++c) {
        uint32_t v[Planes][4];
#pragma unroll
        for (int plane = 0; plane < Planes; ++plane)
          load_matrices_transposed(v[plane], row + plane * kPlaneBytes + 32 * c);
        multiply(mixed[2 * c], mixed[2 * c + 1], weights, v);
      }
    }
  }

  // Through shared memory, which turns each lane's pairs into whole chunks.
  FUSED_VIT_DEVICE void write(const AttentionJob& job, const Block& block, int warp_row) {
    const int lane = threadIdx.x % kWarp;
    float* rows = reinterpret_cast<float*>(shared_memory()) + warp_row * kOutStride;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float factor = 1 / sum_lanes<4>(total[r]);
#pragma unroll
      for (int c = 0; c < Channels / 8; ++c) {
        *reinterpret_cast<float2*>(rows + (8 * r + lane / 4) * kOutStride + 8 * c +
                                   lane % 4 * 2) = {mixed[c][2 * r] * factor,
                                                    mixed[c][2 * r + 1] * factor};
      }
    }
    __syncwarp();
#pragma unroll 1
    for (int i = lane; i < 16 * kPieces; i += kWarp) {
      const int row = i / kPieces, channel = i % kPieces * kChunk;
      block.store_channels(job, block.first_query + warp_row + row, channel,
                           load_aligned(rows, Type::kFloat32, row * kOutStride + channel));
    }
  }

  FUSED_VIT_DEVICE void run(const AttentionJob& job) {
    const Block block(job);
    const int lane = threadIdx.x % kWarp, warp_row = threadIdx.x / kWarp * 16;
    const bool has_queries = block.first_query + warp_row < job.queries;
    char* queries = shared_memory() + kStageBytes;
    fetch<kQueries>(job, block, 0, block.first_query, queries);
    fetch_stage(job, block, 0);
    wait_for_copies<0>();
    __syncthreads();
#pragma unroll
    for (int i = 0; i < Channels / 16 * Planes; ++i) {
      const int c = i / Planes, plane = i % Planes;
      load_matrices(q[c][plane], queries + (plane * kQueries + warp_row + lane % 16) * kRowBytes +
                                     32 * c + lane / 16 * 16);
    }
#pragma unroll 1
    for (int step = 0; step * kKeys < job.keys; ++step) {
      wait_for_copies<0>();
      __syncthreads();  // this stage has landed for all, and all are done with the other
      if ((step + 1) * kKeys < job.keys) fetch_stage(job, block, step + 1);
      if (has_queries)
        attend(job, block, block.first_query + warp_row, step * kKeys,
               shared_memory() + step % 2 * kStageBytes);
    }
    __syncthreads();
    if (has_queries) write(job, block, warp_row);
  }
};

template <class Kernel>
__global__ void __launch_bounds__(kThreads) attention_kernel(const AttentionJob job) {
  Kernel().run(job);
}

template <class Half, int Planes, int Channels = 32>
void launch_attention(const AttentionJob& job, cudaStream_t stream) {
  if constexpr (Channels < kMaxHeadSize) {
    if (job.head_size > Channels)
      return launch_attention<Half, Planes, padded_head_size(Channels + 1)>(job, stream);
  }
  using Kernel = Attention<Half, Planes, Channels>;
  launch(attention_kernel<Kernel>, {Kernel::Block::grid(job), kThreads, Kernel::kSharedBytes},
         stream, job);
}

}  // namespace

void run_attention(const AttentionJob& job, cudaStream_t stream) {
  if (job.qkv.planes == 2) return launch_attention<__nv_bfloat16, 2>(job, stream);
  if (job.qkv.type == Type::kFloat16) return launch_attention<__half, 1>(job, stream);
  launch_attention<__nv_bfloat16, 1>(job, stream);
}

}  // namespace fused_vit::cuda
