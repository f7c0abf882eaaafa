// Packed models, found again by the weights that they were made from. An entry serves only while
// every weight has the checksum that it had then, and goes when the memory of any of them does.
#pragma once

#include <algorithm>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "core/fused_vit.h"
#include "process_wide.h"

namespace fused_vit {

struct Weight {
  fv_tensor view;
  std::weak_ptr<void> memory;
  uint64_t checksum;
};

using Packed = std::shared_ptr<const fv_model>;

class PackCache : public ProcessWide<PackCache> {
 public:
  // If there is no current entry, pack() makes one. Another thread may write to a weight meanwhile,
  // so it is kept only if read_again(weights) gives the same checksums before and after.
  template <class Pack, class ReadAgain>
  Packed find(const std::string& description, const std::vector<Weight>& weights, Pack pack,
              ReadAgain read_again) {
    std::lock_guard<std::mutex> lock(mutex_);
    drop_if([&](const Entry& entry) { return entry.is_at(weights) && !entry.equals(weights); });
    if (const Entry* entry = entry_at(description, weights)) return entry->packed;
    const Entry entry{description, read_again(weights), pack()};
    if (entry.equals(read_again(weights))) entries_.push_back(entry);
    return entry.packed;
  }

  // For a CUDA graph, which can't wait for checksums: what was last packed from this memory, if
  // anything. `weights` get the checksums that they had then.
  Packed capture(const std::string& description, std::vector<Weight>& weights) {
    std::lock_guard<std::mutex> lock(mutex_);
    Entry* entry = entry_at(description, weights);
    if (!entry) return nullptr;
    entry->captured = true;
    weights = entry->weights;
    return entry->packed;
  }

  // Drops whatever was packed from a weight at this address.
  void forget(const void* address) {
    std::lock_guard<std::mutex> lock(mutex_);
    drop_if([&](const Entry& entry) { return entry.holds(address); });
  }

  // Keeps what was last packed from this address under a name of its own, past its weights' life.
  void pin(const void* address, const std::string& name) {
    std::lock_guard<std::mutex> lock(mutex_);
    for (const Entry& entry : entries_) {
      if (entry.holds(address)) pinned_[name] = entry.packed;
    }
  }

  void unpin(const std::string& name) {
    std::lock_guard<std::mutex> lock(mutex_);
    pinned_.erase(name);
  }

  // Null if there is none of that name.
  Packed find_pinned(const std::string& name) {
    std::lock_guard<std::mutex> lock(mutex_);
    const auto found = pinned_.find(name);
    return found == pinned_.end() ? nullptr : found->second;
  }

 private:
  struct Entry {
    std::string description;
    std::vector<Weight> weights;
    Packed packed;
    bool captured = false;

    bool lost_a_weight() const {
      return std::any_of(weights.begin(), weights.end(),
                         [](const Weight& weight) { return weight.memory.expired(); });
    }

    bool holds(const void* address) const {
      return std::any_of(weights.begin(), weights.end(),
                         [&](const Weight& weight) { return weight.view.data == address; });
    }

    bool is_at(const std::vector<Weight>& others) const {
      return std::equal(
          weights.begin(), weights.end(), others.begin(), others.end(),
          [](const Weight& a, const Weight& b) { return a.view.data == b.view.data; });
    }

    bool equals(const std::vector<Weight>& others) const {
      return std::equal(weights.begin(), weights.end(), others.begin(),
                        [](const Weight& a, const Weight& b) {
                          return a.checksum == b.checksum && a.view.dtype == b.view.dtype &&
                                 std::equal(a.view.shape, a.view.shape + a.view.rank, b.view.shape,
                                            b.view.shape + b.view.rank);
                        });
    }
  };

  Entry* entry_at(const std::string& description, const std::vector<Weight>& weights) {
    for (Entry& entry : entries_) {
      if (entry.is_at(weights) && entry.description == description && !entry.lost_a_weight())
        return &entry;
    }
    return nullptr;
  }

  // A CUDA graph points into what it was captured with, so that stays as long as the weights do.
  template <class Condition>
  void drop_if(Condition outdated) {
    for (auto next = entries_.begin(); next != entries_.end();) {
      const auto entry = next++;
      if (outdated(*entry) || entry->lost_a_weight())
        retired_.splice(retired_.end(), entries_, entry);
    }
    retired_.remove_if([](const Entry& entry) { return !entry.captured || entry.lost_a_weight(); });
  }

  std::list<Entry> entries_, retired_;
  std::map<std::string, Packed> pinned_;
};

}  // namespace fused_vit
