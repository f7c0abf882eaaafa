// What a device provides, so that model/layers.h can be written once for all of them.
//
// A device owns its layouts. It names them in a struct, which is `Types` here:
//   Linear      a linear layer's packed weights
//   Operand     activations as the left operand of a product, in the layout of the Linear that
//               reads them. So a primitive that makes one is told its `reader`.
//   Qkv         queries, keys and values
//   PendingAdd  a product that is still to be added to a stream; by default, none
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "base/row_function.h"
#include "model/weights.h"

namespace fused_vit {

// The activations between layers: [images, tokens, dim] in float32.
template <class Types>
struct Stream {
  int images, tokens, dim;
  const float* values;
  float* storage;  // the same memory, unless that is the caller's input, which is never written

  // If only the next layer reads a stream, its last add may wait: a GPU then does it in that
  // layer's norm, and saves a pass. A primitive finishes it when it gets that stream as its `in`.
  bool may_defer = false;
  typename Types::PendingAdd pending{};

  int rows() const { return images * tokens; }
  TokenRange all_tokens() const { return {0, tokens}; }
};

// Floats in the device's memory. Null if there are none.
using DeviceFloats = std::shared_ptr<const float>;

struct NormView {
  const float* weight = nullptr;  // null: rows pass through unchanged
  const float* bias = nullptr;
  float epsilon = 0;
};

struct Patches {
  fv_tensor images;     // [images, channels, height, width]
  fv_tensor positions;  // absent, or [1, tokens, dim]
  int size;
  int prefix_tokens;
  const float* prefix;  // [prefix_tokens, dim]
};

struct AttentionOptions {
  int heads, head_size;
  int queries;  // only this many leading tokens get a result
  float scale;
  const float* score_bias;  // null, or [heads, tokens, tokens], added after scaling
};

// What one layer may ask for. Operands are valid until the layer ends.
//
// Each layer also runs once without memory, to size the workspace. Primitives then only count what
// they would allocate.
template <class Types>
class Primitives {
 public:
  using Linear = typename Types::Linear;
  using Operand = typename Types::Operand;
  using Qkv = typename Types::Qkv;

  // Returns each token's pixels, which are zeros for a prefix token. Sets out = positions + prefix.
  virtual Operand gather_patches(const Patches& patches, const Linear& reader,
                                 Stream<Types>& out) = 0;

  // norm(in)
  virtual Operand normalize(Stream<Types>& in, const NormView& norm, const Linear& reader) = 0;
  // out = norm(in[keep]). Without a norm, it is a copy.
  virtual void normalize(Stream<Types>& in, TokenRange keep, const NormView& norm,
                         Stream<Types>& out) = 0;

  // activation(linear(in)). Both linear layers have the same role.
  virtual Operand multiply(const Operand& in, const Linear& linear, Activation activation,
                           const Linear& reader) = 0;
  // out = residual + linear(in). `residual` is null, or has the shape of `out` and may be it.
  virtual void multiply_add(const Operand& in, const Linear& linear, const Stream<Types>* residual,
                            Stream<Types>& out) = 0;

  // qkv(norm(in)). It has the norm in it, so that a device can leave out q for the tokens that are
  // no queries.
  virtual Qkv project_qkv(Stream<Types>& in, const NormView& norm, const Linear& qkv,
                          const AttentionOptions& options) = 0;
  // softmax(q k^T * scale + bias) v
  virtual Operand attend(const Qkv& qkv, const AttentionOptions& options, const Linear& reader) = 0;

  // out = the mean of in[keep] over its tokens
  virtual void mean(Stream<Types>& in, TokenRange keep, Stream<Types>& out) = 0;
  // out = function(in, other)
  virtual void map_rows(Stream<Types>& in, const RowFunction& function, const Stream<Types>& other,
                        Stream<Types>& out) = 0;

 protected:
  ~Primitives() = default;
};

// `in` and `out` are the same memory and shape, or do not overlap.
template <class Types>
struct LayerArguments {
  Stream<Types> in, out;
  Stream<Types> other;  // average only
  TokenRange keep;      // of in's tokens; the count is never 0 here
  fv_tensor images;     // embed only, in the place of `in`
  fv_tensor positions;
};

// A layer with its weights packed. It never changes, so models and threads can share it.
template <class Types>
class Layer {
 public:
  virtual ~Layer() = default;
  virtual void forward(Primitives<Types>& device, LayerArguments<Types>& arguments) const = 0;
};

// Where a linear layer stands, which decides its number format and its padding.
enum class LinearRole {
  kPatchEmbedding,  // never quantised; float32 in bf16x3, since it would make most of that error
  kQkv,
  kAttentionOutput,
  kFfn,
  kHead  // always float32
};

// A batch goes through the layers in passes, each of as many images as keep within these.
struct PassLimits {
  size_t workspace_bytes;
  int rows;
};

// What a layer runs with. `scratch` is the same for all layers of a pass.
struct Resources {
  int threads;
  void* scratch = nullptr;
  void* cuda_stream = nullptr;
};

// The shapes and addresses of a pass. With the same key, a model asks its device for the same work.
using PassKey = std::vector<int64_t>;

template <class Types>
class Device {
 public:
  virtual ~Device() = default;

  // Equal for two devices that pack alike.
  virtual std::string name() const = 0;
  virtual PassLimits limits(int threads) const = 0;

  // `head_size` is for the two roles of attention.
  virtual typename Types::Linear pack(const LinearWeights& weights, LinearRole role,
                                      int head_size) const = 0;
  virtual DeviceFloats store(const std::vector<float>& values) const = 0;

  // Both call layer.forward with this device's primitives.
  virtual size_t scratch_bytes(const Layer<Types>& layer, const LayerArguments<Types>& arguments,
                               int threads) const = 0;
  virtual void run(const Layer<Types>& layer, LayerArguments<Types>& arguments,
                   const Resources& resources) const = 0;

  // `layers` calls run() for each layer. A device may instead repeat what it did for that key.
  virtual void run_pass(const PassKey&, const std::function<void()>& layers,
                        const Resources&) const {
    layers();
  }
};

}  // namespace fused_vit
