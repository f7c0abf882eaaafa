#include "cuda/dispatch.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "base/tensor.h"
#include "cuda/device.h"
#include "model/self_check.h"

namespace fused_vit::cuda {
namespace {

constexpr const char* kRouteNames[] = {"cuda", "cuda-library", "cuda-large-tiles",
                                       "cuda-small-tiles"};

int capability_of(int device) {
  int major, minor;
  check(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device));
  check(cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device));
  return 10 * major + minor;
}

std::unique_ptr<Model> model_for(const ModelSource& source, int device, const Choice& choice) {
  return make_unchecked_model(source, choice.precision, device, capability_of(device),
                              parse_enum<Route>("kernel", choice.kernel, kRouteNames));
}

void self_check_route(int device, const Choice& choice, const std::vector<float>& expected) {
  const OnDevice on_device(device);
  const Precision precision = choice.precision;
  const auto model = model_for(self_check::source(precision), device, choice);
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
    throw std::runtime_error(join("The ", choice.kernel, " kernels failed their self-check in ",
                                  name_of(precision), " on GPU ", device,
                                  ": they differ from the CPU by ", *error,
                                  ". Use another precision or the CPU, and please report this."));
  }
}

}  // namespace

int version() { return CUDART_VERSION; }
const char* absence() { return ""; }

std::vector<Choice> rank_kernels(Precision precision, fv_dtype weights, int device) {
  const int capability = capability_of(device);
  const int oldest = CUDART_VERSION < 13000 ? 70 : 75;
  if (capability < oldest) {
    refuse("This GPU is sm_", capability, ", but this build needs sm_", oldest, " or newer.",
           capability >= 70 ? " Build with CUDA 12 for it." : " Run the model on the CPU.");
  }
  const bool tensor_cores = capability >= 80;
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
  std::vector<Choice> choices{{precision, kRouteNames[0]}};
  if (!tensor_cores || precision == Precision::kFp32) return choices;
  const bool widens = weight_bits(precision) != 0 && precision != Precision::kInt8;
  for (int route = widens ? 2 : 1; route < 4; ++route)
    choices.push_back({precision, kRouteNames[route]});
  return choices;
}

std::unique_ptr<Model> make_model(const ModelSource& source, fv_dtype weights, int device,
                                  const TrustedResult& trusted) {
  const std::vector<Choice> choices = rank_kernels(source.program.precision, weights, device);
  const Precision precision = choices[0].precision;
  {
    static std::mutex mutex;
    static std::set<std::pair<int, Precision>> checked;
    std::lock_guard<std::mutex> lock(mutex);
    if (checked.count({device, precision}) == 0) {
      const std::vector<float> expected = trusted(precision);
      // The first choice only picks among the others, if there are any.
      for (size_t i = choices.size() > 1; i < choices.size(); ++i)
        self_check_route(device, choices[i], expected);
      checked.insert({device, precision});
    }
  }
  const std::string& forced = source.program.kernel;
  return model_for(source, device, {precision, forced.empty() ? kRouteNames[0] : forced.c_str()});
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
