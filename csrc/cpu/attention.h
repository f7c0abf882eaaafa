// softmax(q k^T) v for a few queries at a time, with an online softmax over chunks of keys. Scores
// exist only as one strip in L1, and a head's keys and values stay in L2.
#pragma once

#include <algorithm>

#include "cpu/activation.h"
#include "cpu/kernels.h"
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
  static constexpr int kKeys = 288;  // takes 257 tokens in one chunk, and divides by every tile

 public:
  static int head_stride(int head_size) {
    return Output::kRotates ? head_size : round_up(head_size, kLanes);
  }

  // [which head is packed][its keys][its values]
  static size_t thread_bytes(int keys, int head_size) {
    return round_up(
        kCacheLine + Right<Engine>::bytes(head_size, keys) + Right<Engine>::bytes(keys, head_size),
        2 * kCacheLine);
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
        attention.pack_keys();
        attention.pack_values();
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
        keys_(packed, in.head_size),
        values_(packed + Right<Engine>::bytes(in.head_size, in.keys), in.keys) {}

  // Zero beyond this image's tokens and this head's channels.
  FUSED_VIT_INLINE Vec load_kv(const float* matrix, int key, int channel) const {
    if (key >= in_.keys) return Vec{};
    return load(
        matrix + (image_ * in_.keys + key) * in_.kv_stride + head_ * in_.head_size + channel,
        in_.head_size - channel);
  }

  void pack_keys() const {
    for (int key = 0; key < round_up(in_.keys, Engine::kTileCols); key += kLanes) {
      for (int channel = 0; channel < keys_.padded_depth(); channel += kLanes) {
        Vec block[kLanes];
        for (int i = 0; i < kLanes; ++i) block[i] = load_kv(in_.k, key + i, channel);
        transpose(block);
        for (int i = 0; i < kLanes; i += 2) {
          keys_.store(engine_, channel + i, key, block[i], block[i + 1]);
        }
      }
    }
  }

  void pack_values() const {
    for (int key = 0; key < values_.padded_depth(); key += 2) {
      for (int channel = 0; channel < round_up(in_.head_size, Engine::kTileCols);
           channel += kLanes) {
        values_.store(engine_, key, channel, load_kv(in_.v, key, channel),
                      load_kv(in_.v, key + 1, channel));
      }
    }
  }

  // sums (+)= left * right[k : k + left's depth, first : first + columns]
  static void multiply(const Left<Engine>& left, int rows, const Right<Engine>& right, int k,
                       int first, int columns, float* sums, int stride, bool accumulate) {
    for (int column = 0; column < columns; column += Engine::kTileCols) {
      for (int row = 0; row < rows; row += Engine::kTileRows) {
        Engine::multiply({left.at(row, 0), left.strip_stride(), right.group(first + column, k),
                          left.groups, std::min(Engine::kTileRows, rows - row),
                          sums + row * stride + column, stride, accumulate});
      }
    }
  }

  void attend(int first_query, const Output& out) const {
    const int rows = std::min(kQueries, in_.queries - first_query);
    const int64_t first_row = image_ * in_.queries + first_query;
    alignas(kCacheLine) Element query_memory[Left<Engine>::elements(kQueries, kMaxHeadSize)];
    alignas(kCacheLine) Element weight_memory[Left<Engine>::elements(kQueries, kKeys)];
    alignas(kCacheLine) float scores[kQueries][kKeys];
    alignas(kCacheLine) float mixed[kQueries][kMaxHeadSize];
    Vec peak[kQueries], total[kQueries];

    // Scores are in units of log2, so that softmax needs only exp2.
    const Left<Engine> queries(query_memory, in_.head_size);
    for (int i = 0; i < rows; ++i) {
      const float* q = in_.q + (first_row + i) * in_.q_stride + head_ * in_.head_size;
      for (int c = 0; c < queries.padded_depth(); c += kLanes) {
        engine_.store_left(queries.at(i, c), load(q + c, in_.head_size - c) * (in_.scale * kLog2E));
      }
    }

    [[maybe_unused]] const typename Engine::Session session;
    for (int key = 0; key < in_.keys; key += kKeys) {
      const int count = std::min(kKeys, in_.keys - key);
      const Left<Engine> weights(weight_memory, count);
      multiply(queries, rows, keys_, 0, key, count, scores[0], kKeys, false);
      Vec chunk_peak[kQueries];
      for (int i = 0; i < rows; ++i) {
        if (in_.score_bias) add_bias(first_query + i, key, count, scores[i]);
        chunk_peak[i] = mask_and_find_peak(scores[i], count, weights.padded_depth());
      }
      for (int i = 0; i < rows; ++i) {
        if (key == 0) {
          peak[i] = chunk_peak[i];
          total[i] = Vec{};
        } else {
          const Vec new_peak = at_least(chunk_peak[i], peak[i]);
          const Vec fade = exp2_of_negative(peak[i] - new_peak);
          for (int c = 0; c < in_.head_size; c += kLanes)
            store(mixed[i] + c, load(mixed[i] + c) * fade);
          total[i] *= fade;
          peak[i] = new_peak;
        }
        total[i] += exponentiate(scores[i], peak[i], weights, i);
      }
      multiply(weights, rows, values_, key, 0, in_.head_size, mixed[0], kMaxHeadSize, key > 0);
    }
    for (int i = 0; i < rows; ++i) {
      store_head(mixed[i], 1.0f / sum_lanes(total[i]), out, static_cast<int>(first_row) + i);
    }
  }

  void add_bias(int query, int key, int count, float* scores) const {
    const float* bias = in_.score_bias + (int64_t{head_} * in_.keys + query) * in_.keys + key;
    for (int j = 0; j < count; j += kLanes) {
      store(scores + j, load(scores + j) + load(bias + j, count - j) * kLog2E);
    }
  }

  static FUSED_VIT_INLINE Vec mask_and_find_peak(float* scores, int count, int padded_count) {
    constexpr float kMasked = -__builtin_inff();
    Vec peak = splat(kMasked);
    int j = 0;
    for (; j + kLanes <= count; j += kLanes) peak = at_least(peak, load(scores + j));
    for (; j < padded_count; j += kLanes) {
      const Vec masked = keep_first(load(scores + j), count - j, kMasked);
      store(scores + j, masked);
      peak = at_least(peak, masked);
    }
    return max_lanes(peak);
  }

  // Writes one row of unnormalised softmax weights, and returns their sums by lane.
  FUSED_VIT_INLINE Vec exponentiate(const float* scores, Vec peak, const Left<Engine>& weights,
                                    int row) const {
    const Engine engine = engine_;
    Element* to = weights.at(row, 0);
    Vec total{};
    for (int group = weights.groups; group > 0; --group) {
#pragma GCC unroll 4
      for (int j = 0; j < Engine::kGroup; j += kLanes) {
        const Vec weight = exp2_of_negative(load(scores + j) - peak);
        total += weight;
        engine.store_left(to + j, weight);
      }
      scores += Engine::kGroup;
      to += Left<Engine>::kGroupElements;
    }
    return total;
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
  Right<Engine> keys_;    // [channel][key]
  Right<Engine> values_;  // [key][channel]
};

}  // namespace fused_vit::cpu::FUSED_VIT_TIER
