#include "cpu/packed_linear.h"

#include <algorithm>

#include "base/thread_pool.h"

namespace fused_vit::cpu {
namespace {

struct Spread {
  const LinearWeights& linear;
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

PackedLinear::PackedLinear(const Kernels& kernels, const LinearWeights& linear, int group,
                           int group_stride)
    : kernels_(kernels) {
  const Spread spread{linear, group, group_stride};
  LinearReader reader{};
  reader.read = read_spread;
  reader.context = &spread;
  reader.scale = linear.scale.data();
  reader.bias = linear.bias.data();
  reader.inputs = linear.inputs / group * group_stride;
  reader.outputs = linear.outputs;
  if (linear.quantized) {
    reader.codes = linear.quantized->codes.data();
    reader.code_scales = linear.quantized->scales.data();
  }
  memory_ = Pages(kernels.packed_bytes(reader.inputs, reader.outputs));
  kernels.pack(reader, memory_.data(), num_threads());
  view_ = {memory_.data(), reader.inputs, reader.outputs};
}

}  // namespace fused_vit::cpu
