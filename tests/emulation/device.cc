// The runtime's bookkeeping. Tests read and steer it through emulated_state.
#include <chrono>
#include <map>

#include "cuda_runtime.h"
#include "fault.h"
#include "traffic.h"

namespace {

struct State {
  int64_t reversed;   // the order of blocks, warps and lanes
  int64_t capturing;  // whether every stream but the default is being captured
  int64_t faulty;     // whether the results of cuBLASLt and of AMX are off
  int64_t library_version = 120600;
  int64_t launches, default_stream_launches, allocations, synchronisations, current_device;
} state;

// The device's number picks its architecture. The last is kept for a test that needs a fresh one.
constexpr int kCapabilities[] = {80, 75, 61, 70, 86, 90};
constexpr size_t kMaxSharedBytes = 99 << 10;  // sm_86's, the least among sm_80 and newer

cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;
std::map<void*, size_t> allowed_shared_bytes;

void stall(int64_t& counter) {
  emulation::require(!state.capturing, "an allocation or a wait during graph capture");
  ++counter;
}

}  // namespace

extern "C" __attribute__((visibility("default"))) State* emulated_state() { return &state; }
extern "C" __attribute__((visibility("default"))) emulation::Traffic* emulated_traffic() {
  return &emulation::traffic;
}

namespace emulation {

int capability() { return kCapabilities[state.current_device]; }
size_t library_version() { return state.library_version; }
float injected_error() { return state.faulty ? 1.25f : 1; }

void count_launch(cudaStream_t stream) {
  ++state.launches;
  state.default_stream_launches += stream == nullptr;
}

cudaError_t allow_shared_bytes(void* kernel, size_t bytes) {
  allowed_shared_bytes[kernel] = bytes;
  return bytes <= kMaxSharedBytes ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t launch(void* kernel, const cudaLaunchConfig_t& config,
                   const std::function<void()>& body) {
  const dim3 grid = config.gridDim;
  const bool fits =
      config.dynamicSmemBytes <= std::max<size_t>(48 << 10, allowed_shared_bytes[kernel]);
  if (!fits || grid.x == 0 || grid.y == 0 || grid.y > 65535 || grid.z != 1 || config.numAttrs != 0)
    return cudaErrorInvalidValue;
  count_launch(config.stream);
  blockDim = config.blockDim;
  for (unsigned i = 0, blocks = grid.x * grid.y; i < blocks; ++i) {
    const unsigned block = state.reversed ? blocks - 1 - i : i;
    blockIdx = dim3(block % grid.x, block / grid.x, 0);
    run_block(blockDim.x, config.dynamicSmemBytes, state.reversed, body);
  }
  count_global_bytes();
  return cudaSuccess;
}

}  // namespace emulation

cudaError_t cudaGetLastError() { return cudaSuccess; }
const char* cudaGetErrorString(cudaError_t status) {
  return status == cudaErrorInvalidDevice ? "invalid device ordinal" : "invalid argument";
}

cudaError_t cudaGetDevice(int* device) {
  *device = static_cast<int>(state.current_device);
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (static_cast<size_t>(device) >= std::size(kCapabilities)) return cudaErrorInvalidDevice;
  state.current_device = device;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  if (static_cast<size_t>(device) >= std::size(kCapabilities)) return cudaErrorInvalidDevice;
  const int values[] = {kCapabilities[device] / 10, kCapabilities[device] % 10, 4};
  *value = values[attribute];
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** memory, size_t bytes) {
  stall(state.allocations);
  if (posix_memalign(memory, 256, bytes) != 0) return cudaErrorMemoryAllocation;
  std::memset(*memory, 0xff, bytes);
  return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return cudaSuccess;
}

cudaError_t cudaFree(void* memory) {
  emulation::require(!state.capturing || capture_mode == cudaStreamCaptureModeRelaxed,
                     "a free during graph capture");
  std::free(memory);
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* memory, int value, size_t bytes, cudaStream_t) {
  std::memset(memory, value, bytes);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                            cudaStream_t) {
  std::memcpy(to, from, bytes);
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t) {
  stall(state.synchronisations);
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  *status = stream && state.capturing ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) {
  return cudaMalloc(reinterpret_cast<void**>(event), sizeof(double));
}
cudaError_t cudaEventDestroy(cudaEvent_t event) { return cudaFree(event); }
cudaError_t cudaEventSynchronize(cudaEvent_t) { return cudaStreamSynchronize(nullptr); }

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t) {
  *event =
      std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now().time_since_epoch())
          .count();
  return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  *milliseconds = static_cast<float>(*end - *start);
  return cudaSuccess;
}
