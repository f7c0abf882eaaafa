// The C interface of the core. It takes pointers, sizes and a caller's workspace, returns a
// status, and never throws or aborts.
#pragma once

#include <stddef.h>

#include "base/types.h"

#ifdef __cplusplus
extern "C" {
#endif

#define FV_API __attribute__((visibility("default")))

typedef enum { FV_OK, FV_INVALID_ARGUMENT, FV_OUT_OF_MEMORY, FV_FAILED } fv_status;

typedef struct {
  int rank;
  int64_t sizes[FV_MAX_RANK];
} fv_shape;

// A program with its weights packed. Immutable, so any number of threads may run one.
typedef struct fv_model fv_model;

typedef struct {
  const char* program;       // docs/formats.md describes the text
  const fv_tensor* weights;  // the model keeps no pointer to them
  int weight_count;
  fv_place place;  // of the weights, and of the tensors and workspace of every call

  // Optional. Each weight's version stands for its values. A layer is shared with a donor, and not
  // packed, if that has it with the same versions. Its weights then need no data.
  const uint64_t* versions;
  const fv_model* const* donors;
  int donor_count;
} fv_source;

FV_API fv_status fv_model_create(const fv_source* source, fv_model** model);
FV_API void fv_model_destroy(fv_model* model);
FV_API int fv_model_output_count(const fv_model* model);
// Checks a call, and gives the shape of each float32 output and the size of the workspace.
FV_API fv_status fv_model_plan(const fv_model* model, const fv_call* call, fv_shape* outputs,
                               size_t* workspace_bytes);
// On the CPU the workspace may be null. The calling thread then keeps one between its calls.
FV_API fv_status fv_model_run(const fv_model* model, const fv_call* call, float* const* outputs,
                              void* workspace, size_t workspace_bytes);

// The program that a saved op of format 1 stands for; see model/format1.h. Like every text that is
// handed out here, it lasts until the thread asks for the next.
FV_API fv_status fv_translate_format_1(const char* description, const int* readout,
                                       int readout_count, const fv_tensor* weights, int count,
                                       const char** program);

typedef struct {
  const char* precision;  // the number format that really runs: never "auto", and maybe "int16"
  const char* kernel;
} fv_choice;

// What fv_model_create can run for weights of this type, best first. `kernel` is null past the
// last. CPU kernels that fail their self-check are left out, and named once on stderr.
FV_API fv_status fv_choose(const char* precision, fv_dtype weights, int device, int rank,
                           fv_choice* choice);

// The weights of a program's attention and FFN layers as they are packed: with their channels
// evened out, as model/balance.h says. `weights` are in host memory. Fills each of `out` that is
// not null.
FV_API fv_status fv_balance(const char* program, const fv_tensor* weights, int count,
                            float* const* out);

// A weight of [inputs, outputs] in host memory, as a quantised precision stores it. Gives the two
// shapes, and also fills `codes` and `scales` unless they are null.
FV_API fv_status fv_quantize(const char* precision, const fv_tensor* weight, fv_shape* codes_shape,
                             fv_shape* scales_shape, void* codes, void* scales);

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

// How the CPU blocks [rows, inputs] x [inputs, outputs]; see cpu/gemm_plan.h.
FV_API fv_status fv_gemm_plan(const char* precision, int rows, int inputs, int outputs, int threads,
                              const char** text);

// Why this thread's last call failed.
FV_API const char* fv_last_error(void);

#ifdef __cplusplus
}
#endif
