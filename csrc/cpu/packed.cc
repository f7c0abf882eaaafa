#include "cpu/packed.h"

#include <sys/mman.h>

#include <algorithm>

#include "core/arithmetic.h"
#include "cpu/thread_pool.h"

namespace fused_vit::cpu {
namespace {

constexpr size_t kHugePage = 2 << 20;

struct Spread {
  const Linear& linear;
  int group, stride;
};

void read_spread(const void* context, int input, int first, int count, float* out) {
  const auto& [linear, group, stride] = *static_cast<const Spread*>(context);
  const int source = input / stride * group + input % stride;
  const bool inside = input % stride < group && source < linear.inputs;
  const int present = inside ? std::clamp(linear.outputs - first, 0, count) : 0;
  if (present > 0) linear.read(source, first, present, out);
  std::fill(out + present, out + count, 0.0f);
}

}  // namespace

void Packed::Unmap::operator()(void* memory) const { munmap(memory, bytes); }

Packed::Packed(const Kernels& kernels, const Linear& linear, int group, int group_stride)
    : memory_(nullptr, Unmap{0}) {
  const int inputs = linear.inputs / group * group_stride;
  const size_t bytes = kernels.packed_bytes(inputs, linear.outputs);

  // Weights are streamed on every pass, so they go on huge pages, which must be aligned. The
  // slack is never touched and so costs no memory.
  const size_t mapped = bytes + kHugePage;
  void* memory = mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();
  memory_ = {memory, Unmap{mapped}};
  void* data = reinterpret_cast<void*>(round_up(reinterpret_cast<uintptr_t>(memory), kHugePage));
  madvise(data, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);

  const Spread spread{linear, group, group_stride};
  kernels.pack({read_spread, &spread, linear.scale.data(), linear.bias.data(), inputs,
                linear.outputs, linear.quantized ? linear.quantized->codes.data() : nullptr,
                linear.quantized ? linear.quantized->scales.data() : nullptr},
               data, num_threads());
  view_ = {data, inputs, linear.outputs};
}

}  // namespace fused_vit::cpu
