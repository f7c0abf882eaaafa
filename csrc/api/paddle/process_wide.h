#pragma once

#include <pthread.h>

#include <mutex>

namespace fused_vit {

// One object for the process, and a mutex that a forked child finds unlocked. It is never
// destroyed: Python may still call while the process exits.
template <class Derived>
class ProcessWide {
 public:
  static Derived& instance() {
    static Derived* const object = [] {
      const auto unlock = [] { instance().mutex_.unlock(); };
      pthread_atfork([] { instance().mutex_.lock(); }, unlock, unlock);
      return new Derived;
    }();
    return *object;
  }

 protected:
  std::mutex mutex_;
};

}  // namespace fused_vit
