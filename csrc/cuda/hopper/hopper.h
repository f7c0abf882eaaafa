// Products and attention with the instructions that only sm_90 has: TMA copies tiles, and wgmma
// multiplies them. The tests' software model has neither, so only `make gpu-check` runs these.
// Where they are not built, absent.cc stands behind this header.
#pragma once

#include <functional>

#include "cuda/hopper/gemm_plan.h"
#include "cuda/kernels/jobs.h"
#include "cuda/kernels/runtime.h"

namespace fused_vit::cuda::hopper {

bool is_built();

// out (+)= epilogue(left * weights^T), for `left` of 16 or 8 bits and weights of the same type.
struct GemmJob {
  Matrix left;
  const void* weights;  // [outputs][depth]
  int rows;
  Epilogue epilogue;
  Matrix out;  // with several parts of the depth: float32 [part][rows][outputs], and no epilogue
  bool adds;   // float32 only
  // Whether the weights were there before the previous kernel, so that this one can start early.
  bool overlaps;
};
void run_gemm(const GemmJob& job, const GemmPlan& plan, cudaStream_t stream);

inline bool suits_attention(const AttentionJob& job) {
  return job.head_size == 64 && job.qkv.type != Type::kFloat32 && job.qkv.planes == 1 &&
         !job.score_bias && job.scale > 0;
}
void run_attention(const AttentionJob& job, int multiprocessors, cudaStream_t stream);

// Makes a CUDA graph of what `work` launches, or several with cuBLASLt's calls between them. The
// result is empty if the driver is too old.
Replay record(const std::function<void()>& work);

}  // namespace fused_vit::cuda::hopper
