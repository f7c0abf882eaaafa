// A checksum of all of a weight's bytes, the same on either device, at the speed of memory.
//
// It is the sum of those of its blocks, so any thread can take any block. A block is hashed with
// UMAC's NH (Black et al., 1999), which needs only 32-bit products, and then mixed with its offset.
// Two contents collide about once in 2^32 tries at worst, whatever their pattern.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "base/anywhere.h"

namespace fused_vit {

struct Bytes {
  const char* data;
  size_t size;
};

constexpr size_t kChecksumBlock = 256;

// SplitMix64: every bit of the result depends on every bit of x.
FUSED_VIT_ANYWHERE constexpr uint64_t scramble(uint64_t x) {
  x += 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

struct ChecksumKeys {
  static constexpr int kCount = kChecksumBlock / sizeof(uint32_t);

  FUSED_VIT_ANYWHERE constexpr ChecksumKeys() : of_word() {
    for (int i = 0; i < kCount; ++i) of_word[i] = static_cast<uint32_t>(scramble(i));
  }

  uint32_t of_word[kCount];
};

template <class WordAt>
FUSED_VIT_ANYWHERE uint64_t nh_hash(WordAt word_at) {
  constexpr ChecksumKeys kKeys;
  constexpr int kHalf = ChecksumKeys::kCount / 2;
  uint64_t sum = 0;
  for (int i = 0; i < kHalf; ++i) {
    const uint32_t a = word_at(i) + kKeys.of_word[i];
    const uint32_t b = word_at(kHalf + i) + kKeys.of_word[kHalf + i];
    sum += uint64_t{a} * b;
  }
  return sum;
}

// Of the block at byte `start`. The last one counts as padded with zeros.
FUSED_VIT_ANYWHERE inline uint64_t checksum_of_block(const Bytes& span, size_t start) {
  const char* block = span.data + start;
  const size_t size = span.size - start;
  const auto whole = [=](int i) { return reinterpret_cast<const uint32_t*>(block)[i]; };
  const auto bytewise = [=](size_t i) {
    uint32_t word = 0;
    for (size_t byte = 4 * i; byte < 4 * i + 4 && byte < size; ++byte)
      word |= uint32_t{static_cast<uint8_t>(block[byte])} << byte % 4 * 8;
    return word;
  };
  const bool is_whole = size >= kChecksumBlock && reinterpret_cast<uintptr_t>(block) % 4 == 0;
  return scramble(scramble(start) ^ (is_whole ? nh_hash(whole) : nh_hash(bytewise)));
}

// Of spans in host memory, on the pool's threads.
void checksum(const std::vector<Bytes>& spans, uint64_t* sums);

}  // namespace fused_vit
