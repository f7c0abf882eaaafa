// Memory straight from the operating system, for what is streamed through on every pass.
#pragma once

#include <cstddef>
#include <memory>

namespace fused_vit {

constexpr size_t kHugePage = 2 << 20;

// Zeros. Whole huge pages of them are mapped as such.
class Pages {
 public:
  Pages() = default;
  explicit Pages(size_t bytes);

  void* data() const;
  size_t bytes() const { return mapping_ ? mapping_.get_deleter().bytes : 0; }

 private:
  struct Unmap {
    size_t bytes;
    void operator()(void* mapping) const;
  };

  std::unique_ptr<void, Unmap> mapping_;
};

// The calling thread's workspace, which it keeps for its next call: malloc would hand the pages
// back, and faulting them in again takes a fifth of a small model's time.
class KeptWorkspace {
 public:
  explicit KeptWorkspace(size_t bytes);
  KeptWorkspace(const KeptWorkspace&) = delete;
  ~KeptWorkspace();

  void* data() const;
};

}  // namespace fused_vit
