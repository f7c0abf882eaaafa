// The CPU as a device: which kernels a linear layer gets, and how threads share a layer's images.
#include "cpu/device.h"

#include <algorithm>

#include "base/thread_pool.h"
#include "cpu/primitives.h"
#include "model/executor.h"

namespace fused_vit::cpu {
namespace {

using CpuLayer = Layer<CpuTypes>;
using Arguments = LayerArguments<CpuTypes>;

// The same arguments for `count` of the images, from `first` on.
Arguments some_images(Arguments arguments, int first, int count) {
  for (Stream<CpuTypes>* stream : {&arguments.in, &arguments.other, &arguments.out}) {
    const int64_t offset = int64_t{first} * stream->tokens * stream->dim;
    if (stream->values) stream->values += offset;
    if (stream->storage) stream->storage += offset;
    stream->images = count;
  }
  if (first != 0) arguments.images = slice_of(arguments.images, first, count);
  return arguments;
}

// With enough images, each thread takes a few through a layer on its own. Their buffers then stay
// in its cache, and it waits for no other thread. The images that are left over are shared by all.
class CpuDevice final : public Device<CpuTypes> {
 public:
  explicit CpuDevice(const Choice& choice) : choice_(choice) {}

  std::string name() const override { return join(choice_.name, " ", name_of(choice_.precision)); }

  // Enough rows to pay for streaming the weights and to feed every thread, and few enough to stay
  // in the last-level cache.
  PassLimits limits(int threads) const override {
    return {size_t{8 << 20} * std::clamp(threads, 2, 8), 1 << 20};
  }

  PackedLinear pack(const LinearWeights& weights, LinearRole role, int head_size) const override {
    const Kernels& kernels = *choice_.kernels;
    if (role == LinearRole::kPatchEmbedding) return {embedding_kernels(choice_), weights};
    if (role == LinearRole::kHead) return {head_kernels(), weights};
    if (role == LinearRole::kAttentionOutput)
      return {kernels, weights, head_size, kernels.head_stride(head_size)};
    return {kernels, weights};
  }

  DeviceFloats store(const std::vector<float>& values) const override {
    if (values.empty()) return nullptr;
    const auto copy = std::make_shared<const std::vector<float>>(values);
    return {copy, copy->data()};
  }

  size_t scratch_bytes(const CpuLayer& layer, const Arguments& arguments,
                       int threads) const override {
    const int images = arguments.out.images;
    const Share share = share_of_a_thread(layer, arguments);
    if (share.images == 0) return bytes_for(layer, arguments, images, threads);
    const int most_shared = std::min(images, share.images * threads);
    return std::max(bytes_for(layer, arguments, most_shared, threads),
                    most_shared / share.images * share.bytes);
  }

  void run(const CpuLayer& layer, Arguments& arguments, const Resources& resources) const override {
    const auto forward = [&](int first, int images, int threads, size_t scratch_offset) {
      CpuPrimitives primitives(*choice_.kernels,
                               static_cast<char*>(resources.scratch) + scratch_offset, threads);
      Arguments some = some_images(arguments, first, images);
      layer.forward(primitives, some);
    };
    const int images = arguments.out.images, threads = resources.threads;
    const Share share = share_of_a_thread(layer, arguments);
    const int shares = share.images == 0 ? 0 : images / (share.images * threads) * threads;
    parallel_for(threads, shares, [&](int index, int thread) {
      forward(index * share.images, share.images, 1, thread * share.bytes);
    });
    const int done = shares * share.images;
    if (done < images) forward(done, images - done, threads, 0);
  }

 private:
  // What a thread takes through a layer at a time.
  struct Share {
    int images;  // 0 if their buffers are too large to gain from its cache
    size_t bytes;
  };

  Share share_of_a_thread(const CpuLayer& layer, const Arguments& arguments) const {
    constexpr int kFewestRows = 144;  // that repay reading the weights
    const int images = ceil_div(kFewestRows, std::max(arguments.in.tokens, arguments.out.tokens));
    const size_t bytes = bytes_for(layer, arguments, images, 1);
    return {bytes <= 3 * l2_cache_bytes() ? images : 0, bytes};
  }

  size_t bytes_for(const CpuLayer& layer, const Arguments& arguments, int images,
                   int threads) const {
    CpuPrimitives counter(*choice_.kernels, nullptr, threads);
    Arguments some = some_images(arguments, 0, images);
    layer.forward(counter, some);
    return counter.scratch_bytes();
  }

  Choice choice_;
};

}  // namespace

std::unique_ptr<Model> make_model(const Choice& choice, const ModelSource& source) {
  return std::make_unique<Executor<CpuTypes>>(std::make_unique<CpuDevice>(choice), source);
}

}  // namespace fused_vit::cpu
