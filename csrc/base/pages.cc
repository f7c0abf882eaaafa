#include "base/pages.h"

#include <sys/mman.h>

#include "base/arithmetic.h"

namespace fused_vit {
namespace {

constexpr size_t kMostKept = 128 << 20;  // only one very large image needs more

thread_local Pages workspace;

}  // namespace

// Huge pages must be aligned. The slack is never touched, and so costs no memory.
Pages::Pages(size_t bytes) {
  void* mapping =
      mmap(nullptr, bytes + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) throw std::bad_alloc();
  mapping_ = {mapping, Unmap{bytes}};
  madvise(data(), bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
}

void Pages::Unmap::operator()(void* mapping) const { munmap(mapping, bytes + kHugePage); }

void* Pages::data() const {
  return reinterpret_cast<void*>(round_up(reinterpret_cast<uintptr_t>(mapping_.get()), kHugePage));
}

KeptWorkspace::KeptWorkspace(size_t bytes) {
  if (workspace.bytes() < bytes) workspace = Pages(round_up(bytes, kHugePage));
}

KeptWorkspace::~KeptWorkspace() {
  if (workspace.bytes() > kMostKept) workspace = {};
}

void* KeptWorkspace::data() const { return workspace.data(); }

}  // namespace fused_vit
