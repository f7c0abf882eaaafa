// The only inline PTX outside cuda/hopper. The tests swap this one header for a software model.
// From copy_async on, all need sm_80; for older cards they compile to a trap, and are never
// launched.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
#define FUSED_VIT_SM80(...) __trap()
#else
#define FUSED_VIT_SM80(...) asm volatile(__VA_ARGS__)
#endif

namespace fused_vit::cuda {

__device__ __forceinline__ char* shared_memory() {
  extern __shared__ __align__(128) char memory[];
  return memory;
}

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// For Grid::overlaps. Before sm_90 kernels never overlap, and these do nothing.
__device__ __forceinline__ void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ __forceinline__ void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ __forceinline__ void prefetch(const void* global) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(global));
}

// To 2 ulp; 0 for -infinity.
__device__ __forceinline__ float exp2_fast(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// 16 bytes from global to shared memory, or zeros if not `valid`. They land by wait_for_copies.
__device__ __forceinline__ void copy_async(void* to, const void* from, bool valid) {
  FUSED_VIT_SM80("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
                 "l"(from), "r"(valid ? 16 : 0) : "memory");
}

__device__ __forceinline__ void commit_copies() {
  FUSED_VIT_SM80("cp.async.commit_group;" :: : "memory");
}

// Waits for this thread's copies, all but those of its last `Pending` commits.
template <int Pending>
__device__ __forceinline__ void wait_for_copies() {
  FUSED_VIT_SM80("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

// Four 8x8 matrices of 16-bit values. Lane l gives row l % 8 of matrix l / 8, and gets from each
// matrix the two values at row l / 4, columns l % 4 * 2 and the next.
__device__ __forceinline__ void load_matrices(uint32_t (&r)[4], const void* row) {
  FUSED_VIT_SM80("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];" : "=r"(r[0]),
                 "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(shared_address(row)) : "memory");
}

__device__ __forceinline__ void load_matrices_transposed(uint32_t (&r)[4], const void* row) {
  FUSED_VIT_SM80(
      "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];" : "=r"(r[0]),
      "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(shared_address(row)) : "memory");
}

#define FUSED_VIT_MMA(form, sum)                                                             \
  FUSED_VIT_SM80(                                                                            \
      "mma.sync.aligned." form                                                               \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" : sum(sums[0]),     \
      sum(sums[1]), sum(sums[2]), sum(sums[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), \
      "r"(b0), "r"(b1))

// sums[16x8] += a[16x16] * b[16x8]. With g = lane / 4 and c = lane % 4 * 2, a lane holds pairs:
// sums at (g, c) and (g + 8, c); a at (g, c), (g + 8, c), (g, c + 8) and (g + 8, c + 8); b at depth
// c and c + 8 of column g.
template <class Half>
__device__ __forceinline__ void mma(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0,
                                    uint32_t b1) {
  if constexpr (std::is_same_v<Half, __half>) {
    FUSED_VIT_MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
  } else {
    FUSED_VIT_MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
  }
}

// The same for int8, whose words hold four steps of the depth: a[16x32] * b[32x8].
template <class Byte>
__device__ __forceinline__ void mma(int32_t (&sums)[4], const uint32_t (&a)[4], uint32_t b0,
                                    uint32_t b1) {
  FUSED_VIT_MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r");
}

}  // namespace fused_vit::cuda
