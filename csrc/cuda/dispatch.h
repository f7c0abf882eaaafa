// The GPU, for the rest of the core. A build without CUDA has absent.cc behind this, which refuses.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "base/checksum.h"
#include "model/model.h"
#include "quant/precision.h"

namespace fused_vit::cuda {

// The CUDA runtime that was built in, as 13000 for 13.0; or 0, and the reason.
int version();
const char* absence();

constexpr const char* kRebuildAdvice =
    "Rebuild it from its source folder: FUSED_VIT_CUDA=1 pip install --no-build-isolation "
    "--force-reinstall --no-deps .";

struct Choice {
  Precision precision;  // never kAuto
  const char* kernel;
};

// Users get the first. The others force a Route, for tests and benchmarks.
std::vector<Choice> rank_kernels(Precision precision, fv_dtype weights, int device);

// What a device that is known to work makes of model/self_check.h.
using TrustedResult = std::function<std::vector<float>(Precision)>;

// The first time for a device and precision, this checks the route against the trusted result.
std::unique_ptr<Model> make_model(const ModelSource& source, fv_dtype weights, int device,
                                  const TrustedResult& trusted);

// Waits for the stream, and returns the tensor's bytes.
std::vector<char> download(const fv_tensor& tensor, fv_place place);

bool is_capturing(fv_place place);

// As fv_checksum and fv_spoil_if_changed. Both only queue their work.
void checksum(const std::vector<Bytes>& spans, uint64_t* sums, fv_place place);
void spoil_if_changed(const uint64_t* sums, int count, uint64_t total, float* output,
                      int64_t output_count, fv_place place);

}  // namespace fused_vit::cuda
