// The GPU, for the rest of the core. A build without CUDA has absent.cc behind this, which refuses.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "core/backend.h"
#include "core/checksum.h"
#include "core/precision.h"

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

// The first picks each product's route by timing. The others force one, for tests and benchmarks.
std::vector<Choice> rank_kernels(Precision precision, fv_dtype weights, int device);

// The first time for a device and precision, this checks a tiny model against the CPU.
std::unique_ptr<Backend> make_backend(Precision precision, fv_dtype weights, int device,
                                      const std::string& kernel);

// Waits for the stream, and returns the tensor's bytes.
std::vector<char> download(const fv_tensor& tensor, fv_place place);

bool is_capturing(fv_place place);

// As fv_checksum and fv_spoil_if_changed. Both only queue their work.
void checksum(const std::vector<Bytes>& spans, uint64_t* sums, fv_place place);
void spoil_if_changed(const uint64_t* sums, int count, uint64_t total, float* output,
                      int64_t output_count, fv_place place);

}  // namespace fused_vit::cuda
