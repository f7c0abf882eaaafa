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
typedef enum { FV_FLOAT32, FV_FLOAT16, FV_BFLOAT16, FV_INT64 } fv_dtype;

// Row-major and contiguous. A rank of 0 means that an optional tensor is absent.
typedef struct {
  const void* data;
  fv_dtype dtype;
  int rank;
  int64_t shape[FV_MAX_RANK];
} fv_tensor;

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
  int threads;
} fv_call;

typedef struct {
  int rank;
  int64_t shape[FV_MAX_RANK];  // of the float32 output
  size_t workspace_bytes;
} fv_plan;

// Packed weights and the stages that use them. Immutable, so any number of threads may run one.
typedef struct fv_model fv_model;

// `description` is "key=value" fields joined by spaces; docs/design.md lists them. The model keeps
// no pointer to `weights`.
FV_API fv_status fv_model_create(const char* description, const fv_tensor* weights, int count,
                                 fv_model** model);
FV_API void fv_model_destroy(fv_model* model);
FV_API fv_status fv_model_plan(const fv_model* model, const fv_call* call, fv_plan* plan);
FV_API fv_status fv_model_run(const fv_model* model, const fv_call* call, float* output,
                              void* workspace, size_t workspace_bytes);

typedef struct {
  const char* precision;  // never "auto"
  const char* kernel;
} fv_choice;

// What fv_model_create picks for weights of this type. `isa` may be empty, or caps the CPU tier.
FV_API fv_status fv_choose(const char* precision, fv_dtype weights, const char* isa,
                           fv_choice* choice);
FV_API fv_status fv_dtype_named(const char* name, fv_dtype* dtype);
FV_API fv_status fv_isa(const char** name);

FV_API int fv_num_threads(void);
FV_API fv_status fv_set_num_threads(int threads);

// One thread's rate in GFLOP/s on operands that sit in its cache: the ceiling for that precision.
FV_API fv_status fv_measure_ceiling(const char* precision, double* gflops);

// Why this thread's last call failed.
FV_API const char* fv_last_error(void);

#ifdef __cplusplus
}
#endif
