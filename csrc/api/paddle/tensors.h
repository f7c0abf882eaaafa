// From Paddle's tensors and errors to the core's, and back.
#pragma once

#include "api/c/fused_vit.h"
#include "paddle/common/enforce.h"
#include "paddle/phi/api/include/api.h"
#include "paddle/phi/core/dense_tensor.h"

namespace fused_vit {

using paddle::DataType;
using paddle::Tensor;
using Shape = std::vector<int64_t>;

inline void check(fv_status status) {
  if (status == FV_INVALID_ARGUMENT) {
    PADDLE_THROW(common::errors::InvalidArgument("%s", fv_last_error()));
  }
  if (status == FV_OUT_OF_MEMORY) {
    PADDLE_THROW(common::errors::ResourceExhausted("%s", fv_last_error()));
  }
  if (status != FV_OK) PADDLE_THROW(common::errors::External("%s", fv_last_error()));
}

inline fv_dtype dtype_of(const Tensor& tensor, const char* role) {
  if (tensor.dtype() == DataType::FLOAT32) return FV_FLOAT32;
  if (tensor.dtype() == DataType::FLOAT16) return FV_FLOAT16;
  if (tensor.dtype() == DataType::BFLOAT16) return FV_BFLOAT16;
  if (tensor.dtype() == DataType::INT64) return FV_INT64;
  if (tensor.dtype() == DataType::INT8) return FV_INT8;
  PADDLE_THROW(
      common::errors::InvalidArgument("%s must be float32, float16 or bfloat16, but got %s.", role,
                                      phi::DataTypeToString(tensor.dtype())));
}

inline phi::DenseTensor& dense(const Tensor& tensor) {
  return *static_cast<phi::DenseTensor*>(tensor.impl().get());
}

inline fv_tensor view_of(const Tensor& tensor, const char* role, const phi::Place& place) {
  if (!tensor.defined() || !tensor.is_dense_tensor()) {
    PADDLE_THROW(common::errors::InvalidArgument("%s must be a dense tensor.", role));
  }
  fv_tensor view{nullptr, dtype_of(tensor, role), tensor.dims().size(), {}};
  for (int axis = 0; axis < view.rank; ++axis) view.shape[axis] = tensor.dims()[axis];
  if (tensor.numel() == 0) return view;
  if (!tensor.initialized()) {
    PADDLE_THROW(common::errors::InvalidArgument("%s has no values yet.", role));
  }
  if (tensor.place() != place) {
    PADDLE_THROW(common::errors::InvalidArgument(
        "%s is on %s, but the model is on %s. Move one of them with to(). A static graph also "
        "needs the model's device to be the current one: see paddle.set_device.",
        role, tensor.place().DebugString(), place.DebugString()));
  }
  view.data = tensor.data();
  return view;
}

// Runs an op's body. Any exception but Paddle's own would abort the interpreter.
template <class Body>
Tensor guarded(Body body) try {
  return body();
} catch (const common::enforce::EnforceNotMet&) {
  throw;
} catch (const std::bad_alloc&) {
  PADDLE_THROW(common::errors::ResourceExhausted("Out of memory."));
} catch (const std::exception& error) {
  PADDLE_THROW(common::errors::External("%s", error.what()));
}

inline Tensor empty(int64_t count, DataType dtype, const phi::Place& place) {
  return paddle::experimental::empty(Shape{count}, dtype, place);
}

}  // namespace fused_vit
