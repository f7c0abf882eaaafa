// Attention on heads of 64 channels, with an online softmax. A persistent block takes item after
// item, each 128 queries of one head, while a ring of stages brings keys and values ahead of it.
// Four warpgroups share a multiprocessor, so some multiply while the others take exponentials.
#include "cuda/hopper/hopper.h"
#include "cuda/hopper/slab.h"
#include "cuda/hopper/tensor_map.h"
#include "cuda/hopper/tma.h"
#include "cuda/kernels/attention.h"
#include "cuda/kernels/runtime.h"

namespace fused_vit::cuda::hopper {
namespace {

constexpr int kChannels = 64, kRowBytes = 2 * kChannels;
constexpr int kWarps = 8, kQueries = kWarps * kWarpRows, kResidentBlocks = 2;
constexpr int kKeys = 64;  // in one step
constexpr int kStages = 5;
// A stage is refilled this many steps after its use, by when both warpgroups have left it.
constexpr int kRefillLag = 2;

struct Arguments {
  CUtensorMap queries, keys_and_values, out;
  AttentionJob job;
  int query_blocks, items, steps;
};

struct Shared {
  struct Stage {
    char keys[kKeys * kRowBytes], values[kKeys * kRowBytes];
  } stages[kStages];
  char queries[kWarps][kWarpRows * kRowBytes];
  char slabs[kWarps][kChannels / kSlabColumns][kHalfSlabBytes];
  Barrier full[kStages], empty[kStages], queries_landed[kWarps];
};

// The last images come first: the product before has left those in L2.
struct Item {
  FUSED_VIT_DEVICE Item(const Arguments& a, unsigned index)
      : first_query(index % a.query_blocks * kQueries),
        head(index / a.query_blocks % a.job.heads),
        image(a.job.images - 1 - index / a.query_blocks / a.job.heads) {}
  int first_query, head, image;
};

// Walks the same steps as the block, but ahead of it. Keys go from the last run to the first, so
// that only an item's first step can be short.
class Fetcher {
 public:
  FUSED_VIT_DEVICE void fetch_step(const Arguments& a) {
    if (item_ >= a.items) return;
    Shared& shared = shared_as<Shared>();
    if (steps_left_ == 0) {
      const Item item(a, item_);
      head_ = item.head, image_ = item.image, steps_left_ = a.steps;
    }
    const int first_key = --steps_left_ * kKeys;
    shared.empty[ring_.stage].wait(ring_.parity ^ 1);
    if (elected()) {
      Barrier& full = shared.full[ring_.stage];
      Shared::Stage& stage = shared.stages[ring_.stage];
      full.arrive_and_expect(sizeof stage);
      load_box(stage.keys, a.keys_and_values,
               {(a.job.heads + head_) * kChannels, first_key, image_}, full);
      load_box(stage.values, a.keys_and_values,
               {(2 * a.job.heads + head_) * kChannels, first_key, image_}, full);
    }
    __syncwarp();
    ring_.advance();
    if (steps_left_ == 0) item_ += gridDim.x;
  }

 private:
  RingPosition<kStages> ring_;
  int item_ = blockIdx.x, steps_left_ = 0, head_ = 0, image_ = 0;
};

template <class Half>
struct Attention {
  const Arguments& a;
  Shared& shared = shared_as<Shared>();
  const int warp = warp_index(), lane = threadIdx.x % kWarp;
  RingPosition<kStages> ring;
  Fetcher fetcher;  // the first warp's

  // A lane's state, for rows lane / 4 and 8 further on of its warp's 16 queries.
  uint32_t q[kChannels / 16][4];
  float output[kChannels / 2];
  Peak peak[2];  // in units of log2
  float total[2];

  FUSED_VIT_DEVICE explicit Attention(const Arguments& arguments) : a(arguments) {}

  FUSED_VIT_DEVICE void fetch_queries(int index) {
    if (index >= a.items) return;
    const Item item(a, index);
    if (elected()) {
      shared.queries_landed[warp].arrive_and_expect(sizeof shared.queries[warp]);
      load_box(shared.queries[warp], a.queries,
               {item.head * kChannels, item.first_query + warp * kWarpRows, item.image},
               shared.queries_landed[warp]);
    }
    __syncwarp();
  }

  FUSED_VIT_DEVICE void read_queries(int parity) {
    shared.queries_landed[warp].wait(parity);
#pragma unroll
    for (int c = 0; c < kChannels / 16; ++c) {
      const int piece = (2 * c + lane / 16) ^ lane % 8;
      load_matrices(q[c], shared.queries[warp] + lane % 16 * kRowBytes + piece * 16);
    }
    hand_over_to_tma();
  }

  FUSED_VIT_DEVICE void release(int stage) {
    if (lane == 0) shared.empty[stage].arrive();
  }
  FUSED_VIT_DEVICE void release_previous() {
    release((ring.stage == 0 ? kStages : ring.stage) - 1);
  }

  // Turns scores into weights. The scale is folded into the exponent's one multiply-add.
  template <bool First, int Count>
  FUSED_VIT_DEVICE void softmax(float (&scores)[Count]) {
    const float scale = a.job.scale * kLog2E;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float even = scores[2 * r], odd = scores[2 * r + 1];  // two chains, for their latency
#pragma unroll
      for (int j = 2 * r + 4; j < Count; j += 4)
        even = fmaxf(even, scores[j]), odd = fmaxf(odd, scores[j + 1]);
      if constexpr (First) peak[r] = Peak{}, total[r] = 0;
      const float rescale = peak[r].raise_to(max_lanes<4>(fmaxf(even, odd)) * scale);
      if constexpr (!First) {
        total[r] *= rescale;
#pragma unroll
        for (int j = 2 * r; j < kChannels / 2; j += 4)
          output[j] *= rescale, output[j + 1] *= rescale;
      }
    }
#pragma unroll
    for (int j = 0; j < Count; ++j)
      total[j / 2 % 2] += scores[j] = exp2_fast(scores[j] * scale - peak[j / 2 % 2].value);
  }

  // Leaves its second product running, for the next step's wait to cover.
  template <int Keys, bool First>
  FUSED_VIT_DEVICE void step(int valid_keys = Keys) {
    shared.full[ring.stage].wait(ring.parity);
    const Descriptor keys(shared.stages[ring.stage].keys), values(shared.stages[ring.stage].values);
    float scores[Keys / 2];
    begin_products();
#pragma unroll
    for (int c = 0; c < kChannels / 16; ++c)
      wgmma<Half, false>(scores, q[c], keys.at(c * kMmaBytes), c > 0);
    commit_products();
    if (warp == 0) fetcher.fetch_step(a);
    wait_for_products<0>();
    pin(scores);
    if constexpr (First) {
#pragma unroll
      for (int j = 0; j < Keys / 2; ++j) {
        if (j / 4 * 8 + lane % 4 * 2 + j % 2 >= valid_keys) scores[j] = -INFINITY;
      }
    } else {
      pin(output);
      release_previous();
    }
    softmax<First>(scores);

    uint32_t weights[Keys / 16][4];  // two tiles of sums are laid out as one left operand
#pragma unroll
    for (int j = 0; j < Keys / 4; ++j)
      weights[j / 4][j % 4] = narrow<Half>(scores[2 * j], scores[2 * j + 1]);
    pin(weights);
    if constexpr (!First) pin(output);
    begin_products();
#pragma unroll
    for (int k = 0; k < Keys / 16; ++k)
      wgmma<Half, true>(output, weights[k], values.at(k * 16 * kRowBytes), !First || k > 0);
    commit_products();
    ring.advance();
  }

  // The last warpgroup of a head may have no queries, but must still hand each stage back.
  FUSED_VIT_DEVICE void skip_item() {
    for (int i = 0; i < a.steps; ++i, ring.advance()) {
      shared.full[ring.stage].wait(ring.parity);
      __syncwarp();
      release(ring.stage);
    }
  }

  FUSED_VIT_DEVICE void write(const Item& item) {
    const float factors[] = {1 / sum_lanes<4>(total[0]), 1 / sum_lanes<4>(total[1])};
    float values[kChannels / 2];
#pragma unroll
    for (int j = 0; j < kChannels / 2; ++j) values[j] = output[j] * factors[j / 2 % 2];
    wait_for_stores();
#pragma unroll
    for (int i = 0; i < kChannels / kSlabColumns; ++i)
      write_half_slab<Half>(shared.slabs[warp][i], values + i * kSlabValues);
    hand_over_to_tma();
    if (elected()) {
#pragma unroll
      for (int i = 0; i < kChannels / kSlabColumns; ++i) {
        const Corner corner{item.head * kChannels + i * kSlabColumns,
                            item.first_query + warp * kWarpRows, item.image};
        store_box(a.out, corner, shared.slabs[warp][i]);
      }
    }
    __syncwarp();
  }

  // The first step has ShortKeys: 197 keys cost as much as 208, not 256.
  template <int ShortKeys>
  FUSED_VIT_DEVICE void run() {
    if (threadIdx.x < kStages) {
      shared.full[threadIdx.x].init(1);
      shared.empty[threadIdx.x].init(kWarps);
    }
    if (threadIdx.x < kWarps) shared.queries_landed[threadIdx.x].init(1);
    if (threadIdx.x == 0)
      prefetch_map(a.queries), prefetch_map(a.keys_and_values), prefetch_map(a.out);
    publish_barriers();
    __syncthreads();
    wait_for_previous_kernel();
    let_next_kernel_start();
    fetch_queries(blockIdx.x);
#pragma unroll 1
    for (int i = 0; warp == 0 && i < kStages - kRefillLag; ++i) fetcher.fetch_step(a);

    for (int index = blockIdx.x, parity = 0; index < a.items; index += gridDim.x, parity ^= 1) {
      read_queries(parity);
      fetch_queries(index + gridDim.x);
      const Item item(a, index);
      if (item.first_query + warp / 4 * kWarpgroupRows >= a.job.queries) {
        skip_item();
        continue;
      }
      step<ShortKeys, true>(a.job.keys - (a.steps - 1) * kKeys);
#pragma unroll 1
      for (int i = 1; i < a.steps; ++i) step<kKeys, false>();
      wait_for_products<0>();
      pin(output);
      release_previous();
      write(item);
    }
    wait_for_stores();
  }
};

template <class Half, int ShortKeys>
__global__ void __launch_bounds__(kWarps* kWarp, kResidentBlocks)
    wgmma_attention_kernel(const __grid_constant__ Arguments arguments) {
  Attention<Half>(arguments).template run<ShortKeys>();
}

template <class Half>
auto kernel_for(int short_keys) {
  if (short_keys <= 16) return wgmma_attention_kernel<Half, 16>;
  return short_keys <= 32 ? wgmma_attention_kernel<Half, 32> : wgmma_attention_kernel<Half, 64>;
}

// [image][token][channel]
Array by_image(const Matrix& matrix, int images, int tokens) {
  Array array{matrix.data, matrix.type, matrix.width, tokens, matrix.width};
  array.layers = images;
  array.layer_stride = int64_t{tokens} * matrix.width;
  return array;
}

}  // namespace

void run_attention(const AttentionJob& job, int multiprocessors, cudaStream_t stream) {
  const Array qkv = by_image(job.qkv, job.images, job.keys);
  Arguments a;
  a.queries = tensor_map(qkv, kChannels, kWarpRows);
  a.keys_and_values = tensor_map(qkv, kChannels, kKeys);
  a.out = tensor_map(by_image(job.out, job.images, job.queries), kSlabColumns, kWarpRows);
  a.job = job;
  a.query_blocks = ceil_div(job.queries, kQueries);
  a.items = job.images * job.heads * a.query_blocks;
  a.steps = ceil_div(job.keys, kKeys);

  const int short_keys = job.keys - (a.steps - 1) * kKeys;
  Grid grid{dim3(std::min(a.items, kResidentBlocks * multiprocessors)), kWarps * kWarp,
            sizeof(Shared)};
  grid.overlaps = true;
  launch(job.qkv.type == Type::kFloat16 ? kernel_for<__half>(short_keys)
                                        : kernel_for<__nv_bfloat16>(short_keys),
         grid, stream, a);
}

}  // namespace fused_vit::cuda::hopper
