// What a device implements: four stages on a float32 residual stream of [images, tokens, dim].
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "core/fused_vit.h"
#include "core/quantize.h"

namespace fused_vit {

constexpr int kMaxHeadSize = 128;

enum class Activation { kGelu, kQuickGelu };

// y = (x W) * scale + bias. The weight is in host memory and is only valid while packing.
struct Linear {
  int inputs, outputs;
  fv_tensor weight;          // [inputs, outputs], or for a convolution [outputs, inputs...]
  std::vector<float> scale;  // layer scale stays out of W, where float16 would underflow
  std::vector<float> bias;
  std::optional<Quantized> quantized;  // if it is there, it stands for `weight`

  // W[input, first : first + count]
  void read(int input, int first, int count, float* out) const;
};

struct Norm {
  std::vector<float> weight, bias;
  float epsilon;
};

struct EmbedWeights {
  int channels, patch_height, patch_width;
  Linear projection;
  std::vector<float> prefix;  // [prefix tokens, dim]: the class and distillation tokens

  // Prefix tokens go through the projection as rows of zeros, which adds the bias back.
  std::vector<float> prefix_without_bias() const;
};

struct AttentionWeights {
  std::optional<Norm> norm;
  Linear qkv;  // outputs are [q | k | v][head][channel]
  Linear projection;
  int heads;
  float scale;
  std::vector<float> score_bias;  // empty, or [heads, tokens, tokens], added after scaling
  bool residual;
};

struct FfnWeights {
  std::optional<Norm> norm;
  Linear fc1, fc2;
  Activation activation;
  bool residual;
};

// One trip of some images through the stages. A batch takes as many as keep its memory flat.
struct Pass {
  int images;
  int tokens;          // per image in the stage's input
  fv_readout readout;  // the tokens in its output; `count` is never 0 here
  fv_tensor pixels;    // embed only: these images
  fv_tensor positions;
  int threads;
  void* scratch;  // the same for all stages of a pass
  void* stream;
  // Null for a stage on its own. Otherwise a stage may leave its residual add to the next one, by
  // pointing this at a note of the backend's own; the next stage then finishes `in` in place.
  const void** deferred;
  double* seconds;  // null, or fv_call's stage_seconds

  int rows() const { return images * tokens; }
};

// `in` and `out` are the same buffer, or do not overlap. They differ if the stage drops tokens.
class Stage {
 public:
  virtual ~Stage() = default;
  virtual size_t scratch_bytes(const Pass& pass) const = 0;
  virtual void run(const Pass& pass, const float* in, float* out) const = 0;
};

class Backend {
 public:
  virtual ~Backend() = default;

  // out = [prefix | projection(patches)] + positions
  virtual std::unique_ptr<Stage> embed(const EmbedWeights& weights) const = 0;
  // out = in + projection(attention(qkv(norm(in)))), for the first readout.count tokens
  virtual std::unique_ptr<Stage> qkv_attention(const AttentionWeights& weights) const = 0;
  // out = in + fc2(activation(fc1(norm(in))))
  virtual std::unique_ptr<Stage> ffn(const FfnWeights& weights) const = 0;
  // out = norm(in), for the readout
  virtual std::unique_ptr<Stage> layer_norm(int dim, const std::optional<Norm>& norm) const = 0;

  // The workspace that one pass should keep within, if a single image fits.
  virtual size_t pass_bytes(int threads) const = 0;
};

}  // namespace fused_vit
