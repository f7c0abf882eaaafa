// Reading the caller's tensors.
#pragma once

#include <string>
#include <vector>

#include "base/types.h"

namespace fused_vit {

using Shape = std::vector<int64_t>;

fv_tensor make_tensor(const void* data, fv_dtype dtype, const Shape& shape);
Shape shape_of(const fv_tensor& tensor);
std::string to_string(const Shape& shape);
int64_t element_count(const fv_tensor& tensor);
size_t element_bytes(fv_dtype dtype);
size_t byte_count(const fv_tensor& tensor);
const char* name_of(fv_dtype dtype);
fv_dtype parse_dtype(const std::string& name);
bool is_floating(fv_dtype dtype);

// Items [first, first + count) along the first axis.
fv_tensor slice_of(fv_tensor tensor, int64_t first, int64_t count);

// Elements [first, first + count) of a floating-point tensor in host memory.
void read_floats(const fv_tensor& tensor, int64_t first, int64_t count, float* out);
std::vector<float> read_floats(const fv_tensor& tensor);

}  // namespace fused_vit
