// Packed models, found again by the weights that they were made from. An entry serves only while
// every weight has the checksum that it had then, and goes when the memory of any of them does.
// Entries share the layers that they have in common, so the slices of a model cost no memory.
#pragma once

#include <algorithm>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "api/c/fused_vit.h"
#include "api/paddle/process_wide.h"

namespace fused_vit {

struct Weight {
  fv_tensor view;
  std::weak_ptr<void> memory;
  uint64_t checksum;
  bool has_values = true;
};

inline bool same_layout(const Weight& a, const Weight& b) {
  return a.view.dtype == b.view.dtype && std::equal(a.view.shape, a.view.shape + a.view.rank,
                                                    b.view.shape, b.view.shape + b.view.rank);
}

using Packed = std::shared_ptr<const fv_model>;

// What the core packs from: a program's weights, and the models that may have some of its layers.
struct Ingredients {
  std::vector<Weight> weights;
  std::vector<Packed> donors;
};

// A model whose weights' memory is gone. Other programs over the same list of weights can still be
// made from its layers.
struct Pinned {
  Ingredients ingredients;
  std::map<std::string, Packed> by_program;
};

class PackCache : public ProcessWide<PackCache> {
 public:
  // If there is no current entry, pack(ingredients) makes one. Another thread may write to a weight
  // meanwhile, so it is kept only if read_again(weights) gives the same checksums before and after.
  template <class Pack, class ReadAgain>
  Packed find(const std::string& key, const std::vector<Weight>& weights, Pack pack,
              ReadAgain read_again) {
    std::lock_guard<std::mutex> lock(mutex_);
    drop_if([&](const Entry& entry) { return entry.is_at(weights) && !entry.equals(weights); });
    if (const Entry* entry = entry_at(key, weights)) return entry->packed;

    Ingredients ingredients{read_again(weights), {}};
    drop_if([&](const Entry& entry) { return entry.contradicts(ingredients.weights); });
    for (const Entry& entry : entries_) ingredients.donors.push_back(entry.packed);
    const Entry entry{key, ingredients.weights, pack(ingredients)};
    if (entry.equals(read_again(weights))) entries_.push_back(entry);
    return entry.packed;
  }

  // For a CUDA graph, which can't wait for checksums: what was last packed from this memory, if
  // anything. `weights` get the checksums that they had then.
  Packed capture(const std::string& key, std::vector<Weight>& weights) {
    std::lock_guard<std::mutex> lock(mutex_);
    Entry* entry = entry_at(key, weights);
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
  // So forget() the address first, and then run the one program that is meant.
  void pin(const void* address, const std::string& name) {
    std::lock_guard<std::mutex> lock(mutex_);
    for (const Entry& entry : entries_) {
      if (!entry.holds(address)) continue;
      Ingredients& kept = pinned_[name].ingredients = {entry.weights, {entry.packed}};
      for (Weight& weight : kept.weights) weight.has_values = false;
    }
  }

  void unpin(const std::string& name) {
    std::lock_guard<std::mutex> lock(mutex_);
    pinned_.erase(name);
  }

  // Null if there is none of that name.
  template <class Pack>
  Packed find_pinned(const std::string& name, const std::string& program, Pack pack) {
    std::lock_guard<std::mutex> lock(mutex_);
    const auto found = pinned_.find(name);
    if (found == pinned_.end()) return nullptr;
    Packed& packed = found->second.by_program[program];
    if (!packed) packed = pack(found->second.ingredients);
    return packed;
  }

 private:
  struct Entry {
    std::string key;  // tells apart the programs that run on the same weights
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

    // Whether one of them is a weight of this entry that has changed since.
    bool contradicts(const std::vector<Weight>& others) const {
      return std::find_first_of(weights.begin(), weights.end(), others.begin(), others.end(),
                                [](const Weight& a, const Weight& b) {
                                  return a.view.data == b.view.data && same_layout(a, b) &&
                                         a.checksum != b.checksum;
                                }) != weights.end();
    }

    bool equals(const std::vector<Weight>& others) const {
      return std::equal(weights.begin(), weights.end(), others.begin(),
                        [](const Weight& a, const Weight& b) {
                          return a.checksum == b.checksum && same_layout(a, b);
                        });
    }
  };

  Entry* entry_at(const std::string& key, const std::vector<Weight>& weights) {
    for (Entry& entry : entries_) {
      if (entry.is_at(weights) && entry.key == key && !entry.lost_a_weight()) return &entry;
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
  std::map<std::string, Pinned> pinned_;
};

}  // namespace fused_vit
