#pragma once

// Marks a function that both the host and CUDA kernels call.
#if defined(__CUDACC__)
#define FUSED_VIT_ANYWHERE __host__ __device__
#else
#define FUSED_VIT_ANYWHERE
#endif
