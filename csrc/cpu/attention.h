// softmax(q k^T) v for a few queries at a time, with an online softmax over chunks of keys. Scores
// exist only as one strip in L1, and a head's keys and values stay in L2.
#pragma once

#include <algorithm>

#include "cpu/activation.h"
#include "cpu/kernels.h"
#include "cpu/packed_head.h"
#include "cpu/row_writer.h"
#include "cpu/thread_pool.h"

namespace fused_vit::cpu::FUSED_VIT_TIER {

// OutEngine is the one that runs the output projection.
template <class OutEngine>
class Attention {
  using Engine = std::decay_t<decltype(std::declval<OutEngine>().for_attention())>;
  using Output = RowWriter<OutEngine>;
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

  // Neighbouring pieces share a head, so a thread packs each head that it works on about once.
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
    parallel_for(threads, in.images * in.heads * blocks, [&](int piece, int thread) {
      const int head = piece / blocks;
      const Attention attention(engine, in, head, scratch_of(thread) + kCacheLine);
      if (packed_head(thread) != head) {
        attention.pack();
        packed_head(thread) = head;
      }
      attention.attend(piece % blocks * kQueries, out);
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

  // The left operand of either product.
  template <int MaxDepth>
  struct Rows {
    using Memory = Element[Left<Engine>::elements(kQueries, MaxDepth)];

    Rows(Memory& memory, int depth) : matrix(memory, depth) {}

    Left<Engine> matrix;
    RowTerms terms[kQueries];
  };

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

  // The state of the online softmax. What has one value for each query is worked on by vector.
  struct Softmax {
    float peak[round_up(kQueries, kLanes)], total[round_up(kQueries, kLanes)];
    float fade[round_up(kQueries, kLanes)];  // for what earlier chunks gave
  };

  struct Buffers {
    alignas(kCacheLine) float scores[kQueries][kKeys];
    alignas(kCacheLine) float sums[kQueries][kMaxHeadSize];
    alignas(kCacheLine) float mixed[kQueries][kMaxHeadSize];
    alignas(kCacheLine) typename Rows<kMaxHeadSize>::Memory queries;
    alignas(kCacheLine) typename Rows<kKeys>::Memory weights;
  };

  void attend(int first_query, const Output& out) const {
    const int rows = std::min(kQueries, in_.queries - first_query), head_size = in_.head_size;
    const int first_row = static_cast<int>(image_) * in_.queries + first_query;
    auto& [scores, sums, mixed, query_memory, weight_memory] = on_thread_scratch<Buffers>();
    Rows<kMaxHeadSize> queries(query_memory, head_size);
    Softmax softmax;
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
                                             queries.terms[i], bias_of(first_query + i, key));
          if (key + count == in_.keys) prefetch_around(first_row + i, out);
        }
        weigh(scores, first, some,
              fold_rows(
                  some, [&](int i) { return highest[i]; }, at_least),
              key == 0, softmax, weights);
      }
      multiply(weights.matrix, rows, values.matrix, head_size, sums[0], kMaxHeadSize);
      for (int i = 0; i < rows; ++i) {
        const RowTerms terms = weights.terms[i];
        const Vec fade = splat(softmax.fade[i]);
        for (int c = 0; c < head_size; c += kLanes) {
          const Vec more = values.product(sums[i] + c, terms, c);
          store(mixed[i] + c, key == 0 ? more : load(mixed[i] + c) * fade + more);
        }
      }
    }
    for (int i = 0; i < rows; ++i)
      store_head(mixed[i], splat(1 / softmax.total[i]), out, first_row + i);
  }

  const float* query_of(int64_t row) const {
    return in_.q + row * in_.q_stride + head_ * in_.head_size;
  }

  // This row's output, and a query of the next piece, which is likely this thread's too.
  FUSED_VIT_INLINE void prefetch_around(int row, const Output& out) const {
    for (int c = 0; c < in_.head_size; c += kCacheLine / sizeof(float)) {
      out.prefetch(row, head_ * head_stride(in_.head_size) + c);
      __builtin_prefetch(query_of(row + kQueries) + c, 0, 2);
    }
  }

  // Scores are in units of log2, so that softmax needs only exp2.
  FUSED_VIT_INLINE void write_queries(int first_row, int first, int rows,
                                      float (*staged)[kMaxHeadSize], Rows<kMaxHeadSize>& to) const {
    const int head_size = in_.head_size, depth = to.matrix.padded_depth();
    const float scale = in_.scale * kLog2E;
    Extent extents[kLanes];
    for (int i = 0; i < rows; ++i) {
      const float* q = query_of(first_row + first + i);
      Extent extent{};
      for (int c = 0; c < depth; c += kLanes) {
        const Vec v = load(q + c, head_size - c) * scale;
        extent.add({v});
        if constexpr (kScales<Engine>) {
          store(staged[i] + c, v);
        } else {
          engine_.store_left(to.matrix.at(first + i, c), v);
        }
      }
      extents[i] = extent;
    }
    if constexpr (kScales<Engine>) {
      scale_rows(
          engine_, rows, [&](int i) { return staged[i]; }, Engine::kGroup,
          extent_of_rows(rows, [&](int i) { return extents[i]; }), to.matrix, first, to.terms);
    }
  }

  const float* bias_of(int query, int key) const {
    if (!in_.score_bias) return nullptr;
    return in_.score_bias + (int64_t{head_} * in_.keys + query) * in_.keys + key;
  }

  // Turns a row of sums into scores, with -infinity in the padding, and returns the highest by
  // lane.
  static FUSED_VIT_INLINE Vec finish_scores(float* scores, int count, int padded_count,
                                            const ScaledRight<Engine> keys, const RowTerms query,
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
      if (kScales<Engine> || bias) {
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

  // Turns up to kLanes rows of scores into unnormalised weights.
  FUSED_VIT_INLINE void weigh(float (*scores)[kKeys], int first, int rows, Vec highest, bool starts,
                              Softmax& softmax, Rows<kKeys>& to) const {
    const Engine engine = engine_;
    const Left<Engine> matrix = to.matrix;
    // It starts finite, so that no difference is NaN if a bias masks a whole chunk.
    const Vec before = starts ? splat(-3e38f) : load(softmax.peak + first);
    const Vec peak = at_least(highest, before), fade = exp2_of_negative<false>(before - peak);
    store(softmax.peak + first, peak);
    store(softmax.fade + first, fade);
    float heaviest[kLanes];
    store(heaviest, exp2_of_negative<Engine::kCoarse>(highest - peak));
    Vec totals[kLanes], squares[kLanes];
    for (int i = 0; i < rows; ++i) {
      const Vec row_peak = splat(softmax.peak[first + i]);
      float* values = scores[first + i];
      Element* at = matrix.at(first + i, 0);
      Vec total{}, square{};
      for (int group = matrix.groups; group > 0; --group) {
#pragma GCC unroll 8
        for (int j = 0; j < Engine::kGroup; j += kLanes) {
          const Vec weight = exp2_of_negative<Engine::kCoarse>(load(values + j) - row_peak);
          total += weight;
          square += weight * weight;
          if constexpr (Engine::kInteger) {
            store(values + j, weight + Engine::dither(j) * heaviest[i]);
          } else if constexpr (kScales<Engine>) {
            store(values + j, weight);
          } else {
            engine.store_left(at + j, weight);
          }
        }
        values += Engine::kGroup;
        at += matrix.kGroupElements;
      }
      totals[i] = total;
      if constexpr (kScales<Engine>) squares[i] = square;
    }
    const Vec more = fold_rows(rows, [&](int i) { return totals[i]; }, add_floats);
    store(softmax.total + first, starts ? more : load(softmax.total + first) * fade + more);
    if constexpr (kScales<Engine>) {
      const Extent extent{load(heaviest),
                          fold_rows(rows, [&](int i) { return squares[i]; }, add_floats)};
      scale_rows(
          engine, rows, [&](int i) { return scores[first + i]; }, Engine::kGroup, extent, matrix,
          first, to.terms);
    }
  }

  FUSED_VIT_INLINE void store_head(const float* mixed, Vec factor, const Output& out,
                                   int row) const {
    const int stride = head_stride(in_.head_size), start = head_ * stride;
    for (int c = 0; c < stride; c += kLanes)
      out.store(row, start + c, load(mixed + c) * factor, stride - c);
    if (head_ + 1 == in_.heads) out.pad_from(row, start + stride);
  }

  Engine engine_;
  AttentionInput in_;
  int64_t image_;
  int head_;
  PackedHead<Engine> packed_;
};

}  // namespace fused_vit::cpu::FUSED_VIT_TIER
