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
#include <map>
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

struct Packed {
  std::shared_ptr<const fv_model> model;
  std::shared_ptr<const fv_watch> watch;  // on a GPU, which compares the sampled words itself
};

inline std::vector<const uint32_t*> sampled_words(const std::vector<Weight>& weights) {
  constexpr size_t kSamples = 16;  // each is a cache miss, on every call
  std::vector<const uint32_t*> addresses;
  addresses.reserve(kSamples * weights.size());
  for (const Weight& weight : weights) {
    const size_t skipped = -reinterpret_cast<uintptr_t>(weight.view.data) % sizeof(uint32_t);
    const auto* first =
        reinterpret_cast<const uint32_t*>(static_cast<const char*>(weight.view.data) + skipped);
    const size_t words = (weight.bytes - std::min(skipped, weight.bytes)) / sizeof(uint32_t);
    for (size_t i = 0; i < std::min(words, kSamples); ++i) {
      addresses.push_back(first + (words <= kSamples ? i : i * (words - 1) / (kSamples - 1)));
    }
  }
  return addresses;
}

class PackCache {
 public:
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
  Packed find(const std::string& description, const std::vector<Weight>& weights, bool on_host,
              Pack pack) {
    const uint64_t stamp = stamp_of(weights, on_host);
    std::lock_guard<std::mutex> lock(mutex_);
    for (auto entry = entries_.begin(); entry != entries_.end();) {
      const bool same_weights = entry->has_addresses_of(weights);
      if (entry->is_void() || (same_weights && entry->stamp != stamp)) {
        retire(entry++);
      } else if (same_weights && entry->description == description) {
        return entry->packed;
      } else {
        ++entry;
      }
    }
    entries_.push_back({description, weights, stamp, pack()});
    return entries_.back().packed;
  }

  // Drops whatever was packed from memory that holds this address.
  void forget(uintptr_t address) {
    std::lock_guard<std::mutex> lock(mutex_);
    for (auto entry = entries_.begin(); entry != entries_.end();) {
      entry->holds(address) || entry->is_void() ? retire(entry++) : static_cast<void>(++entry);
    }
    retired_.remove_if([](const Entry& entry) { return entry.lost_a_weight(); });
  }

  // Keeps what was last packed from this address under a name of its own, past its weights' life.
  void pin(uintptr_t address, const std::string& name) {
    std::lock_guard<std::mutex> lock(mutex_);
    for (const Entry& entry : entries_) {
      if (entry.holds(address)) pinned_[name] = entry.packed.model;
    }
  }

  void unpin(const std::string& name) {
    std::lock_guard<std::mutex> lock(mutex_);
    pinned_.erase(name);
  }

  // The model is null if there is none of that name.
  Packed find_pinned(const std::string& name) {
    std::lock_guard<std::mutex> lock(mutex_);
    const auto found = pinned_.find(name);
    return {found == pinned_.end() ? nullptr : found->second, nullptr};
  }

 private:
  struct Entry {
    std::string description;
    std::vector<Weight> weights;
    uint64_t stamp;
    Packed packed;

    bool lost_a_weight() const {
      return std::any_of(weights.begin(), weights.end(),
                         [](const Weight& weight) { return weight.memory.expired(); });
    }

    bool is_void() const {
      return lost_a_weight() || (packed.watch && fv_watch_tripped(packed.watch.get()));
    }

    bool holds(uintptr_t address) const {
      return std::any_of(weights.begin(), weights.end(), [&](const Weight& weight) {
        return address - reinterpret_cast<uintptr_t>(weight.view.data) < weight.bytes;
      });
    }

    bool has_addresses_of(const std::vector<Weight>& others) const {
      return std::equal(
          weights.begin(), weights.end(), others.begin(), others.end(),
          [](const Weight& a, const Weight& b) { return a.view.data == b.view.data; });
    }
  };

  // A CUDA graph points into what it was captured with, so that stays as long as the weights do.
  void retire(std::list<Entry>::iterator entry) {
    const fv_watch* watch = entry->packed.watch.get();
    if (watch && fv_watch_captured(watch)) return retired_.splice(retired_.end(), entries_, entry);
    entries_.erase(entry);
  }

  static uint64_t stamp_of(const std::vector<Weight>& weights, bool on_host) {
    uint64_t stamp = 0;
    const auto mix = [&](uint64_t word) {
      stamp = ((stamp ^ word) + (stamp >> 29)) * 0x9e3779b97f4a7c15;
    };
    for (const Weight& weight : weights) {
      mix(weight.version);
      mix(weight.view.dtype);
      for (int axis = 0; axis < weight.view.rank; ++axis) mix(weight.view.shape[axis]);
    }
    if (on_host) {
      for (const uint32_t* word : sampled_words(weights)) mix(*word);
    }
    return stamp;
  }

  std::mutex mutex_;
  std::list<Entry> entries_, retired_;
  std::map<std::string, std::shared_ptr<const fv_model>> pinned_;
};

}  // namespace fused_vit
