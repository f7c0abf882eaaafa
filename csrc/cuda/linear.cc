#include "cuda/linear.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/arithmetic.h"
#include "base/thread_pool.h"
#include "cuda/hopper/hopper.h"

namespace fused_vit::cuda {
namespace {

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
  if (library_can_finish() && !uses_wgmma() && input_.planes == 1) {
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
    const int place = places[output];
    char* const row = &codes[place * row_bytes];
    for (int k = 0; k < quantized.depth; ++k) {
      if (bits_ == 8) {
        row[widens() ? code_position(k) : k] = quantized.codes[k * stride + output];
      } else {
        const int code = quantized.codes[k / 2 * stride + output] >> k % 2 * 4 & 15;
        row[nibble_position(k) / 2] |= static_cast<char>(code << nibble_position(k) % 2 * 4);
      }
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

const void* DeviceLinear::plain_weights(const Queue& queue) const {
  if (!widens()) return weights_.get();
  Matrix widened = input_;
  widened.data = queue.widened_weights;
  run_widen({weights_.get(), bits_, group_scales_.get(), widened, outputs_}, queue.stream);
  return widened.data;
}

void DeviceLinear::run_library(const Operand& in, const void* bias, const Matrix& out, bool adds,
                               const Queue& queue) const {
  context_->library.multiply(in.values, in.rows, plain_weights(queue), bias, out, adds,
                             queue.library_workspace, queue.stream);
}

void DeviceLinear::run_mma(const Operand& in, const Epilogue& epilogue, const Matrix& out,
                           Route route, cudaStream_t stream) const {
  run_gemm({in.values, weights_.get(), bits_, group_scales_.get(), in.rows, epilogue, out},
           route == Route::kLargeTiles, stream);
}

hopper::GemmPlan DeviceLinear::wgmma_plan(int rows, bool may_split) const {
  return hopper::plan_gemm({rows, outputs_, static_cast<int>(input_.bytes(1)), may_split},
                           context_->card.multiprocessors, context_->forced_tiling());
}

void DeviceLinear::run_wgmma(const Operand& in, const hopper::GemmPlan& plan,
                             const Epilogue& epilogue, const Matrix& out, bool adds,
                             const Queue& queue) const {
  hopper::GemmJob job{};
  job.left = in.values;
  job.weights = plain_weights(queue);
  job.rows = in.rows;
  job.epilogue = epilogue;
  job.out = out;
  job.adds = adds;
  job.overlaps = !widens();
  hopper::run_gemm(job, plan, queue.stream);
}

// `run` must give the same result each time: it is repeated for timing.
void DeviceLinear::run_best(const Operand& in, TimedShape::Purpose purpose,
                            const std::function<void(Route)>& run, cudaStream_t stream) const {
  if (!on_tensor_cores()) return run(Route::kLibrary);
  std::vector<Route> routes{Route::kLargeTiles, Route::kSmallTiles};
  if (suits_library()) routes.insert(routes.begin(), Route::kLibrary);
  if (std::count(routes.begin(), routes.end(), context_->route)) return run(context_->route);
  run(context_->fastest({in.rows, input_.width, outputs_, purpose}, routes, run, stream));
}

Product DeviceLinear::product(void* sums, const float* row_scales) const {
  const bool integers = input_.type == Type::kInt8;
  const bool integer_sums = integers && suits_library() && !uses_wgmma();
  return {{sums, integer_sums ? Type::kInt32 : Type::kFloat32, outputs_},
          {integers ? row_scales : nullptr, scale_.get(), bias_.get()}};
}

Product DeviceLinear::multiply(const Operand& in, void* sums, const Queue& queue) const {
  Product result = product(sums, in.row_scales);
  if (uses_wgmma()) {
    const hopper::GemmPlan plan = wgmma_plan(in.rows, /*may_split=*/true);
    run_wgmma(in, plan, {}, result.sums, /*adds=*/false, queue);
    result.parts = plan.parts;
    result.part_rows = in.rows;
    return result;
  }
  const auto run = [&](Route route) {
    route == Route::kLibrary ? run_library(in, nullptr, result.sums, /*adds=*/false, queue)
                             : run_mma(in, {}, result.sums, route, queue.stream);
  };
  // With nothing to fuse, cuBLASLt loses only where the weights have to be widened for it.
  suits_library() && !widens() ? run(Route::kLibrary)
                               : run_best(in, TimedShape::kSums, run, queue.stream);
  return result;
}

bool DeviceLinear::can_add(int rows) const {
  if (uses_wgmma()) return wgmma_plan(rows, /*may_split=*/true).parts == 1;
  return library_can_finish() && rows > 1;
}

void DeviceLinear::add_to(const Operand& in, float* residual, const Queue& queue) const {
  const Product result = product(residual, in.row_scales);
  if (!uses_wgmma()) return run_library(in, bias_.get(), result.sums, /*adds=*/true, queue);
  run_wgmma(in, wgmma_plan(in.rows, /*may_split=*/false), result.epilogue, result.sums,
            /*adds=*/true, queue);
}

// Sums of codes are not yet scaled, and could overflow 16 bits.
bool DeviceLinear::needs_sums(const Matrix& out) const {
  return !uses_wgmma() && (rotates() || out.planes > 1);
}

void DeviceLinear::apply(const Operand& in, std::optional<Activation> activation, const Matrix& out,
                         void* sums, const Queue& queue, const Reader& reader) const {
  Product result = product(sums, in.row_scales);
  result.epilogue.activates = activation.has_value();
  result.epilogue.activation = activation.value_or(Activation::kGelu);
  if (uses_wgmma()) {
    run_wgmma(in, wgmma_plan(in.rows, /*may_split=*/false), result.epilogue, out, /*adds=*/false,
              queue);
    if (reader) reader({out});
    return;
  }
  if (!activation && narrow_bias_)
    return run_library(in, narrow_bias_.get(), out, /*adds=*/false, queue);
  if (!needs_sums(out)) result.sums = out;
  const auto run = [&](Route route) {
    if (route == Route::kLibrary) {  // not with cuBLASLt's own GELU, which is the tanh form
      run_library(in, nullptr, result.sums, /*adds=*/false, queue);
      reader ? reader(result) : run_finish({result, out, in.rows}, queue.stream);
    } else {
      run_mma(in, result.epilogue, out, route, queue.stream);
      if (reader) reader({out});
    }
  };
  run_best(in, activation ? TimedShape::kActivatedOperand : TimedShape::kOperand, run,
           queue.stream);
}

}  // namespace fused_vit::cuda
