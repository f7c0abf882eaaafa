// softmax(q k^T) v for a few queries at a time, with an online softmax over chunks of keys. Scores
// exist only as one strip in L1, and a head's keys and values stay in L2.
#pragma once

#include <algorithm>

#include "base/thread_pool.h"
#include "cpu/attention/packed_head.h"
#include "cpu/attention/softmax.h"
#include "cpu/gemm/operand_writer.h"
#include "cpu/kernels.h"
#include "cpu/simd/activation.h"

namespace fused_vit::cpu::FUSED_VIT_ISA {

// OutEngine is the one that runs the output projection.
template <class OutEngine>
class Attention {
  using Engine = std::decay_t<decltype(std::declval<OutEngine>().for_attention())>;
  using Output = OperandWriter<OutEngine>;
  using Element = typename Engine::Element;
  static constexpr int kQueries = round_up(12, Engine::kTileRows);
  static constexpr int kKeys = PackedHead<Engine>::kChunkKeys;

 public:
  static int head_stride(int head_size) {
    return Output::kRotates ? head_size : round_up(head_size, kLanes);
  }

  // [which head is packed][that head]
  static size_t thread_bytes(int keys, int head_size) {
    return round_up(kCacheLine + PackedHead<Engine>::bytes(keys, head_size), 2 * kCacheLine);
  }

  // Neighbouring tasks share a head, so a thread packs each head that it works on about once.
  static void run(const OutEngine& engine, const AttentionInput& in, const Output& out,
                  void* scratch, int threads) {
    const auto scratch_of = [&](int thread) {
      return static_cast<char*>(scratch) + thread * thread_bytes(in.keys, in.head_size);
    };
    const auto packed_head = [&](int thread) -> int& {
      return *reinterpret_cast<int*>(scratch_of(thread));
    };
    for (int thread = 0; thread < threads; ++thread) packed_head(thread) = -1;
    const int blocks = ceil_div(in.queries, kQueries);
    parallel_for(threads, in.images * in.heads * blocks, [&](int task, int thread) {
      const int head = task / blocks;
      const Attention attention(engine, in, head, scratch_of(thread) + kCacheLine);
      if (packed_head(thread) != head) {
        attention.pack();
        packed_head(thread) = head;
      }
      attention.attend(task % blocks * kQueries, out);
    });
    out.finish_all(threads);
  }

 private:
  Attention(const OutEngine& engine, const AttentionInput& in, int head_in_batch, char* packed)
      : engine_(engine.for_attention()),
        in_(in),
        image_(head_in_batch / in.heads),
        head_(head_in_batch % in.heads),
        packed_(packed, in.keys, in.head_size) {}

  void pack() const {
    const int64_t start = image_ * in_.keys * in_.kv_stride + head_ * in_.head_size;
    packed_.pack(engine_, in_.k + start, in_.v + start, in_.kv_stride);
  }

  template <int MaxDepth>
  using Rows = QueryRows<Engine, kQueries, MaxDepth>;

  static void multiply(const Left<Engine>& left, int rows, const Right<Engine>& right, int columns,
                       float* sums, int stride) {
    for (int column = 0; column < columns; column += Engine::kTileCols) {
      for (int row = 0; row < rows; row += Engine::kTileRows) {
        Engine::multiply({left.at(row, 0), left.strip_stride(), right.group(column, 0), left.groups,
                          std::min(Engine::kTileRows, rows - row), sums + row * stride + column,
                          stride, false});
      }
    }
  }

  struct Buffers {
    alignas(kCacheLine) float scores[kQueries][kKeys];
    alignas(kCacheLine) float sums[kQueries][kMaxHeadSize];
    alignas(kCacheLine) float attended[kQueries][kMaxHeadSize];
    alignas(kCacheLine) typename Rows<kMaxHeadSize>::Memory queries;
    alignas(kCacheLine) typename Rows<kKeys>::Memory weights;
  };

  // One task: up to kQueries queries of one head, against all its keys.
  void attend(int first_query, const Output& out) const {
    const int rows = std::min(kQueries, in_.queries - first_query), head_size = in_.head_size;
    const int first_row = static_cast<int>(image_) * in_.queries + first_query;
    auto& [scores, sums, attended, query_memory, weight_memory] = on_thread_scratch<Buffers>();
    Rows<kMaxHeadSize> queries(query_memory, head_size);
    OnlineSoftmax<Engine, kQueries, kKeys> softmax;
    for (int i = 0; i < rows; i += kLanes)
      write_queries(first_row, i, std::min(kLanes, rows - i), sums, queries);

    [[maybe_unused]] const typename Engine::Session session;
    for (int key = 0; key < in_.keys; key += kKeys) {
      const int count = packed_.count(key);
      const ScaledRight<Engine> keys = packed_.keys(key), values = packed_.values(key);
      Rows<kKeys> weights(weight_memory, count);
      multiply(queries.matrix, rows, keys.matrix, count, scores[0], kKeys);
      for (int first = 0; first < rows; first += kLanes) {
        const int some = std::min(kLanes, rows - first);
        Vec highest[kLanes];
        for (int i = first; i < first + some; ++i) {
          highest[i - first] = finish_scores(scores[i], count, weights.matrix.padded_depth(), keys,
                                             queries.scales[i], bias_of(first_query + i, key));
          if (key + count == in_.keys) prefetch_around(first_row + i, out);
        }
        const Vec row_highest = fold_rows(some, [&](int i) { return highest[i]; }, at_least);
        softmax.add_chunk(engine_, scores, first, some, row_highest, key == 0, weights);
      }
      multiply(weights.matrix, rows, values.matrix, head_size, sums[0], kMaxHeadSize);
      for (int i = 0; i < rows; ++i) {
        const RowScale row_scale = weights.scales[i];
        const Vec rescale = splat(softmax.rescale[i]);
        for (int c = 0; c < head_size; c += kLanes) {
          const Vec more = values.product(sums[i] + c, row_scale, c);
          store(attended[i] + c, key == 0 ? more : load(attended[i] + c) * rescale + more);
        }
      }
    }
    for (int i = 0; i < rows; ++i)
      store_head(attended[i], splat(1 / softmax.total[i]), out, first_row + i);
  }

  const float* query_of(int64_t row) const {
    return in_.q + row * in_.q_stride + head_ * in_.head_size;
  }

  // Fetches this row's place in the output, and a query of the next task, which is likely this
  // thread's too.
  FUSED_VIT_INLINE void prefetch_around(int row, const Output& out) const {
    for (int c = 0; c < in_.head_size; c += kCacheLine / sizeof(float)) {
      out.prefetch(row, head_ * head_stride(in_.head_size) + c);
      __builtin_prefetch(query_of(row + kQueries) + c, 0, 2);
    }
  }

  // Scores are in units of log2, so that softmax needs only exp2.
  FUSED_VIT_INLINE void write_queries(int first_row, int first, int rows,
                                      float (*floats)[kMaxHeadSize], Rows<kMaxHeadSize>& to) const {
    const int head_size = in_.head_size, depth = to.matrix.padded_depth();
    const float scale = in_.scale * kLog2E;
    Extent extents[kLanes];
    for (int i = 0; i < rows; ++i) {
      const float* q = query_of(first_row + first + i);
      Extent extent{};
      for (int c = 0; c < depth; c += kLanes) {
        const Vec v = load(q + c, head_size - c) * scale;
        extent.add({v});
        if constexpr (kScaled<Engine>) {
          store(floats[i] + c, v);
        } else {
          engine_.store_left(to.matrix.at(first + i, c), v);
        }
      }
      extents[i] = extent;
    }
    if constexpr (kScaled<Engine>) {
      scale_rows(
          engine_, rows, [&](int i) { return floats[i]; }, Engine::kGroup,
          extent_of_rows(rows, [&](int i) { return extents[i]; }), to.matrix, first, to.scales);
    }
  }

  const float* bias_of(int query, int key) const {
    if (!in_.score_bias) return nullptr;
    return in_.score_bias + (int64_t{head_} * in_.keys + query) * in_.keys + key;
  }

  // Turns a row of sums into scores, with -infinity in the padding, and returns the highest by
  // lane.
  static FUSED_VIT_INLINE Vec finish_scores(float* scores, int count, int padded_count,
                                            const ScaledRight<Engine> keys, const RowScale query,
                                            const float* bias) {
    constexpr float kMasked = -__builtin_inff();
    const auto score = [&](int j) __attribute__((always_inline)) {
      const Vec product = keys.product(scores + j, query, j);
      return bias ? product + load(bias + j, count - j) * kLog2E : product;
    };
    Vec highest = splat(kMasked);
    int j = 0;
    for (; j + 2 * kLanes <= count; j += 2 * kLanes) {
      const Vec a = score(j), b = score(j + kLanes);
      if (kScaled<Engine> || bias) {
        store(scores + j, a);
        store(scores + j + kLanes, b);
      }
      highest = at_least(highest, at_least(a, b));
    }
    for (; j < padded_count; j += kLanes) {
      const Vec masked = j < count ? keep_first(score(j), count - j, kMasked) : splat(kMasked);
      store(scores + j, masked);
      highest = at_least(highest, masked);
    }
    return highest;
  }

  FUSED_VIT_INLINE void store_head(const float* attended, Vec factor, const Output& out,
                                   int row) const {
    const int stride = head_stride(in_.head_size), start = head_ * stride;
    for (int c = 0; c < stride; c += kLanes)
      out.store(row, start + c, load(attended + c) * factor, stride - c);
    if (head_ + 1 == in_.heads) out.pad_from(row, start + stride);
  }

  Engine engine_;
  AttentionInput in_;
  int64_t image_;
  int head_;
  PackedHead<Engine> packed_;
};

}  // namespace fused_vit::cpu::FUSED_VIT_ISA
