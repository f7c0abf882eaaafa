// Weights that nobody can write to, so that one checksum serves for many calls.
//
// Paddle leaves no trace of most writes, so by default an op reads every weight in full on every
// call. A seal lifts that. nn/custody.py asks for one while it alone holds the weight, and breaks
// it before it hands the weight out.
#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>

#include "api/paddle/process_wide.h"

namespace fused_vit {

struct Seal {
  std::weak_ptr<void> memory;         // once it is freed, its address may be another tensor's
  std::atomic<uint64_t> checksum{0};  // 0 until an op has worked it out
  bool by_predictor;                  // then it holds only for calls that are vouched for too
};

class Seals : public ProcessWide<Seals> {
 public:
  std::shared_ptr<Seal> seal(const void* address, std::weak_ptr<void> memory, bool by_predictor) {
    std::lock_guard<std::mutex> lock(mutex_);
    for (auto seal = seals_.begin(); seal != seals_.end();)
      seal->second->memory.expired() ? seal = seals_.erase(seal) : ++seal;
    const auto seal = seals_[address] = std::make_shared<Seal>();
    seal->memory = std::move(memory);
    seal->by_predictor = by_predictor;
    return seal;
  }

  void unseal(const void* address) {
    std::lock_guard<std::mutex> lock(mutex_);
    seals_.erase(address);
  }

  // Null if there is none.
  std::shared_ptr<Seal> find(const void* address) {
    std::lock_guard<std::mutex> lock(mutex_);
    const auto found = seals_.find(address);
    return found == seals_.end() || found->second->memory.expired() ? nullptr : found->second;
  }

 private:
  std::map<const void*, std::shared_ptr<Seal>> seals_;
};

}  // namespace fused_vit
