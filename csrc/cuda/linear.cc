#include "cuda/linear.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <tuple>
#include <utility>

#include "base/arithmetic.h"
#include "base/thread_pool.h"

namespace fused_vit::cuda {
namespace {

class Event {
 public:
  explicit Event(cudaStream_t stream) {
    check(cudaEventCreate(&event_));
    check(cudaEventRecord(event_, stream));
  }
  Event(const Event&) = delete;
  ~Event() { cudaEventDestroy(event_); }

  float since(const Event& start) const {
    float milliseconds;
    check(cudaEventSynchronize(event_));
    check(cudaEventElapsedTime(&milliseconds, start.event_, event_));
    return milliseconds;
  }

 private:
  cudaEvent_t event_;
};

// Quantised models run their patch embedding, and all that is not a weight product, in float16.
Matrix input_layout(Precision precision, const LinearWeights& linear) {
  const int width = round_up(linear.inputs, kWidthMultiple);
  if (precision == Precision::kFp32) return {nullptr, Type::kFloat32, width};
  if (precision == Precision::kBf16x3) return {nullptr, Type::kBfloat16, width, 3, 0};
  if (precision == Precision::kBf16) return {nullptr, Type::kBfloat16, width};
  return {nullptr, precision == Precision::kInt8 && linear.quantized ? Type::kInt8 : Type::kFloat16,
          width};
}

}  // namespace

// The workspace sizes are those that NVIDIA recommends.
Context::Context(int device, int capability, Route route)
    : device(device),
      tensor_cores(capability >= 80),
      route(route),
      library(device, capability >= 90 ? 32 << 20 : 4 << 20) {}

Route Context::fastest(const std::array<int, 4>& shape, const std::vector<Route>& routes,
                       const std::function<void(Route)>& run, cudaStream_t stream) const {
  std::lock_guard<std::mutex> lock(mutex_);
  if (const auto known = fastest_.find(shape); known != fastest_.end()) return known->second;
  if (is_capturing(stream)) return routes[0];
  constexpr int kRepeats = 3;
  Route best = routes[0];
  float best_time = std::numeric_limits<float>::infinity();
  for (const Route candidate : routes) {
    run(candidate);  // loads its code
    const Event start(stream);
    for (int i = 0; i < kRepeats; ++i) run(candidate);
    const float time = Event(stream).since(start);
    if (time < best_time) std::tie(best, best_time) = std::make_pair(candidate, time);
  }
  return fastest_[shape] = best;
}

DeviceLinear::DeviceLinear(std::shared_ptr<const Context> context, Precision precision,
                           const LinearWeights& linear, int group, int group_stride)
    : context_(std::move(context)),
      input_(input_layout(precision, linear)),
      outputs_(round_up(linear.outputs / group * group_stride, kWidthMultiple)),
      bits_(linear.quantized ? linear.quantized->bits : 16),
      scaled_(
          std::any_of(linear.scale.begin(), linear.scale.end(), [](float s) { return s != 1; })) {
  std::vector<int> places(linear.outputs);
  std::vector<float> scale(outputs_), bias(outputs_);
  for (int i = 0; i < linear.outputs; ++i) {
    places[i] = i / group * group_stride + i % group;
    scale[places[i]] = linear.scale[i];
    bias[places[i]] = linear.bias[i];
  }
  linear.quantized ? pack_codes(*linear.quantized, places, scale) : pack_floats(linear, places);
  scale_ = upload(scale);
  bias_ = upload(bias);
  // cuBLASLt can add a bias itself, if it has the output's type and there is no scale.
  if (can_add() && input_.planes == 1) {
    Matrix narrow{nullptr, input_.type, outputs_};
    narrow.data = (narrow_bias_ = allocate<char>(narrow.bytes(1))).get();
    run_finish({{{bias_.get(), Type::kFloat32, outputs_}}, narrow, 1}, nullptr);
    check(cudaStreamSynchronize(nullptr));
  }
}

void DeviceLinear::pack_floats(const LinearWeights& linear, const std::vector<int>& places) {
  std::vector<float> padded(size_t{1} * input_.width * outputs_);
  parallel_for(num_threads(), linear.inputs, [&](int k, int) {
    float* row = &padded[size_t{1} * k * outputs_];
    linear.read(k, 0, linear.outputs, row);
    for (int i = linear.outputs - 1; places[i] != i; --i)
      row[places[i]] = std::exchange(row[i], 0.0f);
  });
  const DeviceArray<float> floats = upload(padded);
  Matrix packed = input_;
  packed.low_plane = 1;
  packed.data = (weights_ = allocate<char>(packed.bytes(outputs_))).get();
  run_pack({floats.get(), packed, outputs_}, nullptr);
  check(cudaStreamSynchronize(nullptr));
}

void DeviceLinear::pack_codes(const Quantized& quantized, const std::vector<int>& places,
                              std::vector<float>& scale) {
  const size_t row_bytes = quantized.depth * bits_ / 8, stride = quantized.outputs;
  std::vector<char> codes(outputs_ * row_bytes);
  std::vector<uint32_t> group_scales(
      bits_ == 4 ? size_t{1} * quantized.depth / kInt4Group * outputs_ : 0);
  parallel_for(num_threads(), quantized.outputs, [&](int output, int) {
    const int place = places[output], per_byte = 8 / bits_;
    for (int k = 0; k < quantized.depth; k += per_byte) {
      codes[place * row_bytes + (widens() ? code_position(k) : k) / per_byte] =
          quantized.codes[k / per_byte * stride + output];
    }
    for (size_t i = 0; i < group_scales.size() / outputs_; ++i)
      group_scales[i * outputs_ + place] = quantized.scales[i * stride + output];
    float column_scale = 1;
    if (bits_ == 8) std::memcpy(&column_scale, &quantized.scales[output], sizeof column_scale);
    scale[place] *= column_scale;
  });
  weights_ = upload(codes);
  group_scales_ = upload(group_scales);
}

void DeviceLinear::run_library(const Operand& in, const void* bias, const Matrix& out, bool adds,
                               const Queue& queue) const {
  context_->library.multiply(in.values, in.rows, weights_.get(), bias, out, adds,
                             queue.library_workspace, queue.stream);
}

void DeviceLinear::run_own(const Operand& in, const Epilogue& epilogue, const Matrix& out,
                           Route route, cudaStream_t stream) const {
  run_gemm({in.values, weights_.get(), bits_, group_scales_.get(), in.rows, epilogue, out},
           route == Route::kLargeTiles, stream);
}

// `run` must give the same result each time: it is repeated for timing.
void DeviceLinear::run_best(const Operand& in, int purpose, const std::function<void(Route)>& run,
                            cudaStream_t stream) const {
  if (!context_->tensor_cores || input_.type == Type::kFloat32) return run(Route::kLibrary);
  std::vector<Route> routes{Route::kLargeTiles, Route::kSmallTiles};
  if (suits_library()) routes.insert(routes.begin(), Route::kLibrary);
  if (std::count(routes.begin(), routes.end(), context_->route)) return run(context_->route);
  run(context_->fastest({in.rows, input_.width, outputs_, purpose}, routes, run, stream));
}

Product DeviceLinear::product(void* sums, const float* row_scales) const {
  const bool integers = input_.type == Type::kInt8;
  return {{sums, integers && suits_library() ? Type::kInt32 : Type::kFloat32, outputs_},
          {integers ? row_scales : nullptr, scale_.get(), bias_.get()}};
}

void DeviceLinear::multiply(const Operand& in, void* sums, const Queue& queue) const {
  const Matrix out = product(sums, nullptr).sums;
  if (suits_library()) return run_library(in, nullptr, out, false, queue);
  run_best(in, 0, [&](Route route) { run_own(in, {}, out, route, queue.stream); }, queue.stream);
}

void DeviceLinear::add_to(const Operand& in, float* stream, const Queue& queue) const {
  run_library(in, bias_.get(), {stream, Type::kFloat32, outputs_}, true, queue);
}

bool DeviceLinear::needs_sums(const Matrix& out) const {
  return out.type != input_.type || out.planes > 1;
}

void DeviceLinear::apply(const Operand& in, std::optional<Activation> activation, const Matrix& out,
                         void* sums, const Queue& queue, const Reader& reader) const {
  if (!activation && narrow_bias_) return run_library(in, narrow_bias_.get(), out, false, queue);
  Product result = product(sums, in.row_scales);
  result.epilogue.activates = activation.has_value();
  result.epilogue.activation = activation.value_or(Activation::kGelu);
  if (!needs_sums(out)) result.sums = out;
  const auto run = [&](Route route) {
    if (route == Route::kLibrary) {  // not with cuBLASLt's own GELU, which is the tanh form
      run_library(in, nullptr, result.sums, false, queue);
      reader ? reader(result) : run_finish({result, out, in.rows}, queue.stream);
    } else {
      run_own(in, result.epilogue, out, route, queue.stream);
      if (reader) reader({out});
    }
  };
  run_best(in, activation ? 1 : 2, run, queue.stream);
}

}  // namespace fused_vit::cuda
