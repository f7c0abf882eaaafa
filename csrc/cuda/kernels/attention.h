// What the two attention kernels share.
#pragma once

#include "base/activation.h"
#include "base/arithmetic.h"
#include "cuda/kernels/chunk.h"
#include "model/limits.h"

namespace fused_vit::cuda {

// A block takes some queries of one head. Neighbouring blocks share the head, and so its keys in
// L2.
template <int Queries>
struct HeadBlock {
  static dim3 grid(const AttentionJob& job) {
    return dim3(job.images * job.heads * ceil_div(job.queries, Queries));
  }

  FUSED_VIT_DEVICE explicit HeadBlock(const AttentionJob& job) {
    const int blocks = (job.queries + Queries - 1) / Queries;
    first_query = blockIdx.x % blocks * Queries;
    head = blockIdx.x / blocks % job.heads;
    image = blockIdx.x / blocks / job.heads;
  }

  // Scores are in units of log2, so that softmax needs only exp2. Keys past the end get -infinity.
  FUSED_VIT_DEVICE float score(const AttentionJob& job, int query, int key, float product) const {
    if (key >= job.keys) return bit_cast<float>(0xff800000);
    float value = product * (job.scale * kLog2E);
    if (job.score_bias && query < job.queries)
      value += job.score_bias[(int64_t{head} * job.keys + query) * job.keys + key] * kLog2E;
    return value;
  }

  FUSED_VIT_DEVICE void store_channels(const AttentionJob& job, int query, int channel,
                                       const Chunk& chunk) const {
    if (query >= job.queries || channel >= job.head_size) return;
    const int64_t row = image * job.queries + query;
    const int column = head * job.head_size + channel;
    if (job.head_size % kChunk == 0) return store(job.out, row, column, chunk);
    store<false>(job.out, row, column, chunk, job.head_size - channel);
  }

  int64_t image;
  int head, first_query;
};

// The running maximum of an online softmax. It starts finite, so that no difference is NaN.
struct Peak {
  float value = -3e38f;

  // Returns the factor for what has been summed so far.
  FUSED_VIT_DEVICE float raise_to(float candidate) {
    const float before = value;
    value = fmaxf(value, candidate);
    return exp2_fast(before - value);
  }
};

}  // namespace fused_vit::cuda
