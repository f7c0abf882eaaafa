// Attention on tensor cores, with an online softmax. It reads packed QKV and writes [token][head]
// [channel]; scores live only in registers. With two planes, each product is three, as in bf16x3.
#include "cuda/kernels/attention.h"
#include "cuda/kernels/runtime.h"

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
  // As many as need no spills.
  static constexpr int kResidentBlocks = Channels <= 64 ? 4 : Channels <= 96 ? 3 : 2;
  static_assert(Planes * kQueries * kRowBytes <= kStageBytes);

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
      int piece = i % kPieces, row = i / kPieces;
      if constexpr (kPieces % 8 != 0) {  // 8 lanes cover all banks with 2 pieces of every other row
        const int sweep = i / (4 * kPieces);
        piece = i / 8 % (kPieces / 2) * 2 + i % 2;
        row = sweep / 2 * 8 + i / 2 % 4 * 2 + sweep % 2;
      }
      const int token = first_token + row % Rows;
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
  float output[Channels / 8][4] = {};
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

    if (job.score_bias || first_key + kKeys > job.keys) {
#pragma unroll
      for (int j = 0; j < kKeys / 2; ++j) {
        float& score = scores[j / 4][j % 4];
        score = block.score(job, first_query + j % 4 / 2 * 8 + lane / 4,
                            first_key + j / 4 * 8 + lane % 4 * 2 + j % 2, score);
      }
    } else {
#pragma unroll
      for (int j = 0; j < kKeys / 2; ++j) scores[j / 4][j % 4] *= job.scale * kLog2E;
    }

#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float highest = peak[r].value;
#pragma unroll
      for (int j = 0; j < kKeys / 4; ++j) highest = fmaxf(highest, scores[j / 2][2 * r + j % 2]);
      const float rescale = peak[r].raise_to(max_lanes<4>(highest));
      total[r] *= rescale;
#pragma unroll
      for (int j = 0; j < Channels / 4; ++j) output[j / 2][2 * r + j % 2] *= rescale;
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
        multiply(output[2 * c], output[2 * c + 1], weights, v);
      }
    }
  }

  // Four lanes hold a pair each of two tiles in two rows. They swap them for a whole chunk each.
  FUSED_VIT_DEVICE void write(const AttentionJob& job, const Block& block, int warp_row) {
    const int lane = threadIdx.x % kWarp;
    const float factors[] = {1 / sum_lanes<4>(total[0]), 1 / sum_lanes<4>(total[1])};
#pragma unroll
    for (int c = 0; c < Channels / 8; c += 2) {
      Chunk chunk;  // [row][tile][2], and then [lane][2]
#pragma unroll
      for (int i = 0; i < kChunk; ++i)
        chunk[i] = output[c + i / 2 % 2][i / 4 * 2 + i % 2] * factors[i / 4];
#pragma unroll
      for (int distance = 1; distance < 4; distance *= 2) {
#pragma unroll
        for (int i = 0; i < kChunk; ++i) {
          if (i & 2 * distance) continue;
          const float low = chunk[i], high = chunk[i + 2 * distance];
          const float other = __shfl_xor_sync(kAllLanes, lane & distance ? low : high, distance);
          chunk[i] = lane & distance ? other : low;
          chunk[i + 2 * distance] = lane & distance ? high : other;
        }
      }
      block.store_channels(job, block.first_query + warp_row + lane / 2 % 2 * 8 + lane / 4,
                           (c + lane % 2) * kChunk, chunk);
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
    if (has_queries) write(job, block, warp_row);
  }
};

template <class Kernel>
__global__ void __launch_bounds__(kThreads, Kernel::kResidentBlocks)
    attention_kernel(const AttentionJob job) {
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
