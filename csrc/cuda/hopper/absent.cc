// For a build that leaves sm_90 out, or whose nvcc is older than 12.5.
#include <stdexcept>

#include "cuda/hopper/hopper.h"

namespace fused_vit::cuda::hopper {

constexpr const char* kAbsent = "This build has no kernels for sm_90.";

bool is_built() { return false; }
void run_gemm(const GemmJob&, const GemmPlan&, cudaStream_t) { throw std::logic_error(kAbsent); }
void run_attention(const AttentionJob&, int, cudaStream_t) { throw std::logic_error(kAbsent); }
Replay record(const std::function<void()>&) { throw std::logic_error(kAbsent); }

}  // namespace fused_vit::cuda::hopper
