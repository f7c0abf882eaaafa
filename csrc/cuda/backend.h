// The GPU, for the rest of the core. A build without CUDA has absent.cc behind this, which refuses.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "core/backend.h"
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

// Notices, without waiting for the device, that some words of its memory have changed.
class Watch {
 public:
  virtual ~Watch() = default;
  // Queues a comparison. If it fails, `output` becomes NaN and tripped() becomes true.
  virtual void check(float* output, int64_t count, void* stream) const = 0;
  virtual bool tripped() const = 0;
  virtual bool captured() const = 0;  // whether a CUDA graph holds a check
};

std::unique_ptr<Watch> make_watch(const std::vector<const uint32_t*>& addresses, fv_place place);

}  // namespace fused_vit::cuda
