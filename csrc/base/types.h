// The plain types that the core shares with its C interface.
#pragma once

#include <stdint.h>

enum { FV_MAX_RANK = 9 };  // Paddle's limit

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

// One run of a model.
typedef struct {
  // Images of [batch, channels, height, width] if the program starts with `embed`. Otherwise
  // float32 [batch, tokens, dim], or [..., dim] if no layer of it looks at more than one token.
  fv_tensor input;
  fv_tensor positions;    // optional, [1, tokens, dim]. Never packed, so it can follow the images.
  int threads;            // at least 1; only the CPU uses them
  void* stream;           // CUDA only
  double* layer_seconds;  // CPU only: null, or a total for each layer, to add its time to
} fv_call;
