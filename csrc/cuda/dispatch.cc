#include "cuda/dispatch.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <tuple>

#include "base/tensor.h"
#include "cuda/device.h"
#include "model/self_check.h"

namespace fused_vit::cuda {
namespace {

const char* kernel_name(Route route) { return kRouteNames[static_cast<int>(route)]; }

// The routes that this one chooses among.
std::vector<Route> alternatives(Route route, const Card& card, Precision precision) {
  if (route == Route::kWgmma) return {Route::kWgmmaLarge, Route::kWgmmaMedium, Route::kWgmmaSmall};
  if (route == Route::kTimed && card.has_tensor_cores() && precision != Precision::kFp32)
    return {Route::kLibrary, Route::kLargeTiles, Route::kSmallTiles};
  return {};
}

void self_check_route(Card card, Precision precision, Route route,
                      const std::vector<float>& expected) {
  const OnDevice on_device(card.device);
  card.multiprocessors = 2;  // so that even in the tiny model, a block takes several tiles
  const auto model = make_unchecked_model(self_check::source(precision), precision, card, route);
  fv_call call = self_check::call();
  std::vector<float> actual(expected.size(), NAN);
  const auto pixels = upload(read_floats(call.input)), output = upload(actual);
  call.input.data = pixels.get();
  const Model::Plan plan = model->plan(call);
  const auto workspace = allocate<char>(plan.workspace_bytes);
  float* const outputs[] = {output.get()};
  model->run(plan, call, outputs, workspace.get(), plan.workspace_bytes);
  copy(actual.data(), output.get(), actual.size() * sizeof(float));

  if (const auto error = self_check::mismatch(actual, expected, precision)) {
    throw std::runtime_error(join("The ", kernel_name(route),
                                  " kernels failed their self-check in ", name_of(precision),
                                  " on GPU ", card.device, ": they differ from the CPU by ", *error,
                                  ". Use another precision or the CPU, and please report this."));
  }
}

void self_check_once(const Card& card, Precision precision, Route route,
                     const TrustedResult& trusted) {
  static std::mutex mutex;
  static std::set<std::tuple<int, Precision, Route>> checked;
  std::lock_guard<std::mutex> lock(mutex);
  if (checked.count({card.device, precision, route}) != 0) return;
  const std::vector<float> expected = trusted(precision);
  const std::vector<Route> others = alternatives(route, card, precision);
  if (others.empty()) self_check_route(card, precision, route, expected);
  for (const Route other : others) self_check_route(card, precision, other, expected);
  checked.insert({card.device, precision, route});
}

}  // namespace

int version() { return CUDART_VERSION; }
const char* absence() { return ""; }

std::vector<Choice> rank_kernels(Precision precision, fv_dtype weights, int device) {
  const Card card(device);
  const int capability = card.capability;
  const int oldest = CUDART_VERSION < 13000 ? 70 : 75;
  if (capability < oldest) {
    refuse("This GPU is sm_", capability, ", but this build needs sm_", oldest, " or newer.",
           capability >= 70 ? " Build with CUDA 12 for it." : " Run the model on the CPU.");
  }
  const bool tensor_cores = card.has_tensor_cores();
  if (precision == Precision::kAuto) {
    // Three bfloat16 products beat float32 where tensor cores are over three times as fast. On the
    // consumer cards of sm_86 and sm_89 they are two to four times, so the data-centre ones only.
    const bool splits = tensor_cores && capability % 10 == 0 && capability < 120;
    precision = splits ? Precision::kBf16x3 : Precision::kFp32;
    if (weights == FV_FLOAT16) precision = Precision::kFp16;
    if (weights == FV_BFLOAT16 && tensor_cores) precision = Precision::kBf16;
  }
  if (!tensor_cores && precision != Precision::kFp32 && precision != Precision::kFp16) {
    refuse(name_of(precision), " needs a GPU of sm_80 or newer, but this one is sm_", capability,
           ". Use fp16 or fp32.");
  }
  std::vector<Route> routes{Route::kTimed};
  // The wgmma kernels come second until they have passed `make gpu-check`: no emulator runs them.
  if (card.has_wgmma() && precision != Precision::kFp32) routes.push_back(Route::kWgmma);
  std::vector<Choice> choices;
  for (const Route route : routes) {
    choices.push_back({precision, kernel_name(route)});
    for (const Route other : alternatives(route, card, precision))
      choices.push_back({precision, kernel_name(other)});
  }
  return choices;
}

std::unique_ptr<Model> make_model(const ModelSource& source, fv_dtype weights, int device,
                                  const TrustedResult& trusted) {
  const Card card(device);
  const Choice best = rank_kernels(source.program.precision, weights, device)[0];
  const std::string& forced = source.program.kernel;
  const Route route =
      parse_enum<Route>("kernel", forced.empty() ? best.kernel : forced, kRouteNames);
  if (route >= Route::kWgmma && !card.has_wgmma())
    refuse("The ", forced, " kernels need sm_90, and a build for it with nvcc 12.5 or newer.");
  self_check_once(card, best.precision, route, trusted);
  return make_unchecked_model(source, best.precision, card, route);
}

std::vector<char> download(const fv_tensor& tensor, fv_place place) {
  const OnDevice on_device(place.device);
  const cudaStream_t stream = static_cast<cudaStream_t>(place.stream);
  std::vector<char> bytes(byte_count(tensor));
  copy(bytes.data(), tensor.data, bytes.size(), stream);
  return bytes;
}

bool is_capturing(fv_place place) {
  const OnDevice on_device(place.device);
  return is_capturing(static_cast<cudaStream_t>(place.stream));
}

void checksum(const std::vector<Bytes>& spans, uint64_t* sums, fv_place place) {
  const OnDevice on_device(place.device);
  const cudaStream_t stream = static_cast<cudaStream_t>(place.stream);
  check(cudaMemsetAsync(sums, 0, spans.size() * sizeof *sums, stream));
  for (size_t first = 0; first < spans.size(); first += ChecksumJob::kMostSpans) {
    ChecksumJob job{};
    job.count = static_cast<int>(std::min<size_t>(ChecksumJob::kMostSpans, spans.size() - first));
    std::copy_n(spans.begin() + first, job.count, job.spans);
    job.sums = sums + first;
    run_checksum(job, stream);
  }
}

void spoil_if_changed(const uint64_t* sums, int count, uint64_t total, float* output,
                      int64_t output_count, fv_place place) {
  const OnDevice on_device(place.device);
  run_spoil({sums, count, total, output, output_count}, static_cast<cudaStream_t>(place.stream));
}

}  // namespace fused_vit::cuda
