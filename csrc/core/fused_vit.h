// The C interface of the core. It takes pointers, sizes and a caller's workspace, returns a
// status, and never throws or aborts.
#pragma once

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define FV_API __attribute__((visibility("default")))

enum { FV_MAX_RANK = 9 };  // Paddle's limit

typedef enum { FV_OK, FV_INVALID_ARGUMENT, FV_OUT_OF_MEMORY, FV_FAILED } fv_status;
typedef enum { FV_FLOAT32, FV_FLOAT16, FV_BFLOAT16, FV_INT64, FV_INT8 } fv_dtype;

// Row-major and contiguous. A rank of 0 means that an optional tensor is absent.
typedef struct {
  const void* data;
  fv_dtype dtype;
  int rank;
  int64_t shape[FV_MAX_RANK];
} fv_tensor;

// Where tensors are and work runs.
enum { FV_CPU = -1 };
typedef struct {
  int device;    // FV_CPU, or the number of a CUDA device
  void* stream;  // a cudaStream_t
} fv_place;

enum { FV_EMBED, FV_QKV_ATTENTION, FV_FFN, FV_LAYER_NORM, FV_STAGE_KINDS };

// The tokens that the encoder returns for each image.
typedef struct {
  int first;
  int count;  // 0: up to the last token
  int mean;   // nonzero: their mean, as one token
} fv_readout;

typedef struct {
  fv_tensor input;      // encoder: [batch, channels, height, width]; single stages: [..., dim]
  fv_tensor positions;  // encoder: [1, tokens, dim]. Never packed, so it can follow the image size.
  fv_readout readout;   // encoder only
  int threads;          // CPU only
  void* stream;         // CUDA only
  double* stage_seconds;  // CPU encoder only: null, or FV_STAGE_KINDS totals to add the time to
} fv_call;

typedef struct {
  int rank;
  int64_t shape[FV_MAX_RANK];  // of the float32 output
  size_t workspace_bytes;
} fv_plan;

// Packed weights and the stages that use them. Immutable, so any number of threads may run one.
typedef struct fv_model fv_model;

// `description` is "key=value" fields joined by spaces; docs/design.md lists them. The model keeps
// no pointer to `weights`. They, and the tensors and workspace of every call, are at `place`.
FV_API fv_status fv_model_create(const char* description, const fv_tensor* weights, int count,
                                 fv_place place, fv_model** model);
FV_API void fv_model_destroy(fv_model* model);
FV_API fv_status fv_model_plan(const fv_model* model, const fv_call* call, fv_plan* plan);
// On the CPU the workspace may be null. The calling thread then keeps one between its calls.
FV_API fv_status fv_model_run(const fv_model* model, const fv_call* call, float* output,
                              void* workspace, size_t workspace_bytes);

typedef struct {
  const char* precision;  // the number format that really runs: never "auto", and maybe "int16"
  const char* kernel;
} fv_choice;

// What fv_model_create can run for weights of this type, best first. `kernel` is null past the
// last. CPU kernels that fail their self-check are left out, and named once on stderr.
FV_API fv_status fv_choose(const char* precision, fv_dtype weights, int device, int rank,
                           fv_choice* choice);

// Rescales one block's channels in place, as fv_model_create does before it packs them; see
// core/balance.h. The weights are float32 in host memory. `names` are joined by commas, and start
// at "norm1", "attn" and so on. Either half of the block may be absent.
FV_API fv_status fv_balance(const char* names, fv_tensor* weights, int count, int heads);

// A weight of [inputs, outputs] in host memory, as a quantised precision stores it. Sets the dtype
// and shape of `codes` and `scales`, and fills them if their data is not null.
FV_API fv_status fv_quantize(const char* precision, const fv_tensor* weight, fv_tensor* codes,
                             fv_tensor* scales);

FV_API fv_status fv_dtype_named(const char* name, fv_dtype* dtype);
FV_API fv_status fv_isa(const char** name);

// The CUDA runtime that was built in, as 13000 for 13.0; or 0, and then the reason.
FV_API int fv_cuda_version(void);
FV_API const char* fv_cuda_absence(void);
// Fails, with the way to rebuild, unless the core was built with this major version of CUDA.
FV_API fv_status fv_require_cuda(int major);

// Writes a checksum of all the bytes of each tensor to `sums`, which is at `place` too. A GPU only
// queues this.
FV_API fv_status fv_checksum(const fv_tensor* tensors, int count, uint64_t* sums, fv_place place);

// A CUDA graph is replayed without the host, so it must check its weights by itself. This queues a
// kernel that fills `output` with NaN, unless the `count` sums add up to `total`.
FV_API fv_status fv_spoil_if_changed(const uint64_t* sums, int count, uint64_t total, float* output,
                                     int64_t output_count, fv_place place);
FV_API fv_status fv_is_capturing(fv_place place, int* capturing);

FV_API int fv_num_threads(void);
FV_API fv_status fv_set_num_threads(int threads);

// One thread's rate in GFLOP/s on operands that sit in its cache: the ceiling for that precision.
FV_API fv_status fv_measure_ceiling(const char* precision, double* gflops);

// Why this thread's last call failed.
FV_API const char* fv_last_error(void);

#ifdef __cplusplus
}
#endif
