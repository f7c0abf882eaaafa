// As much of CUDA as the backend uses, on the host. Device memory is host memory.
#pragma once

#include <math.h>

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>

#include "block.h"

#define CUDART_VERSION 12060
#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(...)

namespace emulation {

// As the base of a vector type, it reports each copy of one.
template <int Bytes>
struct Watched {
  Watched() = default;
  __attribute__((always_inline)) Watched(const Watched& from) { note_copy(this, &from, Bytes); }
  __attribute__((always_inline)) void operator=(const Watched& from) {
    note_copy(this, &from, Bytes);
  }
};

// UBSan holds every access to the alignment that the hardware demands.
template <class T>
struct alignas(8) Pair : Watched<8> {
  Pair(T x, T y) : x(x), y(y) {}
  T x, y;
};

template <class T>
struct alignas(16) Quad : Watched<16> {
  Quad(T x, T y, T z, T w) : x(x), y(y), z(z), w(w) {}
  T x, y, z, w;
};

}  // namespace emulation

using float2 = emulation::Pair<float>;
using uint2 = emulation::Pair<uint32_t>;
using float4 = emulation::Quad<float>;
using uint4 = emulation::Quad<uint32_t>;

inline void __syncthreads() { emulation::sync_block(); }
inline void __syncwarp() { emulation::shuffle_xor(0, 0); }
inline float __shfl_xor_sync(unsigned, float value, int distance) {
  return emulation::shuffle_xor(value, distance);
}
inline void atomicAdd(unsigned long long* sum, unsigned long long term) { *sum += term; }
inline void __nanosleep(unsigned) {}
inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selectors) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> (selectors >> 4 * i & 7) * 8 & 0xff) << 8 * i;
  return result;
}
inline int min(int x, int y) { return x < y ? x : y; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float __fdividef(float x, float y) { return x / y; }
inline int __float2int_rn(float x) {
  return x == x ? static_cast<int>(lrintf(fmaxf(-2e9f, fminf(x, 2e9f)))) : 0;
}

enum cudaError_t {
  cudaSuccess,
  cudaErrorInvalidValue,
  cudaErrorMemoryAllocation,
  cudaErrorInvalidDevice
};
enum cudaMemcpyKind { cudaMemcpyDefault };
enum cudaDeviceAttr {
  cudaDevAttrComputeCapabilityMajor,
  cudaDevAttrComputeCapabilityMinor,
  cudaDevAttrMultiProcessorCount
};
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
enum cudaStreamCaptureStatus { cudaStreamCaptureStatusNone, cudaStreamCaptureStatusActive };
enum cudaStreamCaptureMode { cudaStreamCaptureModeGlobal, cudaStreamCaptureModeRelaxed };
using cudaStream_t = struct Stream*;
using cudaEvent_t = double*;

enum cudaLaunchAttributeID {
  cudaLaunchAttributeClusterDimension,
  cudaLaunchAttributeProgrammaticStreamSerialization
};
struct cudaLaunchAttribute {
  cudaLaunchAttributeID id;
  struct {
    dim3 clusterDim;
    int programmaticStreamSerializationAllowed;
  } val;
};

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
  cudaLaunchAttribute* attrs;
  unsigned numAttrs;
};

cudaError_t cudaGetLastError();
const char* cudaGetErrorString(cudaError_t status);
cudaError_t cudaGetDevice(int* device);
cudaError_t cudaSetDevice(int device);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device);
cudaError_t cudaMalloc(void** memory, size_t bytes);
cudaError_t cudaFree(void* memory);
cudaError_t cudaMemsetAsync(void* memory, int value, size_t bytes, cudaStream_t stream);
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream);
cudaError_t cudaStreamSynchronize(cudaStream_t stream);
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status);
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode);
cudaError_t cudaEventCreate(cudaEvent_t* event);
cudaError_t cudaEventDestroy(cudaEvent_t event);
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream);
cudaError_t cudaEventSynchronize(cudaEvent_t event);
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end);

namespace emulation {
int capability();
void count_launch(cudaStream_t stream);
size_t library_version();
cudaError_t allow_shared_bytes(void* kernel, size_t bytes);
cudaError_t launch(void* kernel, const cudaLaunchConfig_t& config,
                   const std::function<void()>& body);
}  // namespace emulation

template <class Job>
cudaError_t cudaFuncSetAttribute(void (*kernel)(Job), cudaFuncAttribute, int bytes) {
  return emulation::allow_shared_bytes(reinterpret_cast<void*>(kernel), bytes);
}

template <class Job>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Job),
                               const Job& job) {
  return emulation::launch(reinterpret_cast<void*>(kernel), *config, [&] { kernel(job); });
}
