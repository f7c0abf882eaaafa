// Packed models, found again by the weights that they were made from.
//
// Paddle changes neither a tensor's version nor its address on most writes. So an entry is checked
// on every call against address, version and a few sampled words, and the Python side reports
// set_value through forget(). An entry goes when the memory of any of its weights does.
#pragma once

#include <pthread.h>

#include <algorithm>
#include <cstring>
#include <list>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "core/fused_vit.h"

namespace fused_vit {

struct Weight {
  fv_tensor view;
  size_t bytes;
  uint32_t version;
  std::weak_ptr<void> memory;
};

class PackCache {
 public:
  using Model = std::shared_ptr<const fv_model>;

  // Never destroyed: Python may report writes while the process exits.
  static PackCache& instance() {
    static PackCache* cache = [] {
      const auto unlock = [] { instance().mutex_.unlock(); };
      pthread_atfork([] { instance().mutex_.lock(); }, unlock, unlock);
      return new PackCache;
    }();
    return *cache;
  }

  // pack() is called if there is no current entry.
  template <class Pack>
  Model find(const std::string& description, const std::vector<Weight>& weights, Pack pack) {
    const uint64_t stamp = stamp_of(weights);
    std::lock_guard<std::mutex> lock(mutex_);
    for (auto entry = entries_.begin(); entry != entries_.end();) {
      const bool same_weights = entry->has_addresses_of(weights);
      if (entry->lost_a_weight() || (same_weights && entry->stamp != stamp)) {
        entry = entries_.erase(entry);
      } else if (same_weights && entry->description == description) {
        return entry->model;
      } else {
        ++entry;
      }
    }
    entries_.push_back({description, weights, stamp, pack()});
    return entries_.back().model;
  }

  // Drops whatever was packed from memory that holds this address.
  void forget(uintptr_t address) {
    std::lock_guard<std::mutex> lock(mutex_);
    entries_.remove_if([&](const Entry& entry) {
      return std::any_of(entry.weights.begin(), entry.weights.end(), [&](const Weight& weight) {
        return address - reinterpret_cast<uintptr_t>(weight.view.data) < weight.bytes ||
               weight.memory.expired();
      });
    });
  }

 private:
  struct Entry {
    std::string description;
    std::vector<Weight> weights;
    uint64_t stamp;
    Model model;

    bool lost_a_weight() const {
      return std::any_of(weights.begin(), weights.end(),
                         [](const Weight& weight) { return weight.memory.expired(); });
    }

    bool has_addresses_of(const std::vector<Weight>& others) const {
      return std::equal(
          weights.begin(), weights.end(), others.begin(), others.end(),
          [](const Weight& a, const Weight& b) { return a.view.data == b.view.data; });
    }
  };

  static uint64_t stamp_of(const std::vector<Weight>& weights) {
    constexpr size_t kSamples = 16;  // each is a cache miss, on every call
    uint64_t stamp = 0;
    const auto mix = [&](uint64_t word) {
      stamp = ((stamp ^ word) + (stamp >> 29)) * 0x9e3779b97f4a7c15;
    };
    for (const Weight& weight : weights) {
      mix(weight.version);
      mix(weight.view.dtype);
      for (int axis = 0; axis < weight.view.rank; ++axis) mix(weight.view.shape[axis]);
      const size_t words = weight.bytes / sizeof(uint32_t);
      for (size_t i = 0; i < std::min(words, kSamples); ++i) {
        uint32_t word;
        const size_t at = words <= kSamples ? i : i * (words - 1) / (kSamples - 1);
        std::memcpy(&word, static_cast<const char*>(weight.view.data) + at * sizeof word,
                    sizeof word);
        mix(word);
      }
    }
    return stamp;
  }

  std::mutex mutex_;
  std::list<Entry> entries_;
};

}  // namespace fused_vit
