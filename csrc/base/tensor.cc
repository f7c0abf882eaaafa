#include "base/tensor.h"

#include <algorithm>
#include <cstring>
#include <functional>
#include <numeric>

#include "base/error.h"

namespace fused_vit {
namespace {

float from_bits(uint32_t bits) {
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

float widen_bfloat16(uint16_t bits) { return from_bits(uint32_t{bits} << 16); }

float widen_float16(uint16_t bits) {
  const uint32_t magnitude = bits & 0x7fff;
  float value = from_bits((magnitude << 13) + ((127 - 15) << 23));
  if (magnitude < 0x0400) value = static_cast<float>(magnitude) * 0x1p-24f;  // subnormal
  if (magnitude >= 0x7c00) value = from_bits(magnitude << 13 | 0x7f800000);  // infinity or NaN
  return bits & 0x8000 ? -value : value;
}

constexpr const char* kTypeNames[] = {"float32", "float16", "bfloat16", "int64", "int8"};
constexpr size_t kTypeBytes[] = {4, 2, 2, 8, 1};

}  // namespace

fv_tensor make_tensor(const void* data, fv_dtype dtype, const Shape& shape) {
  fv_tensor tensor{data, dtype, static_cast<int>(shape.size()), {}};
  std::copy(shape.begin(), shape.end(), tensor.shape);
  return tensor;
}

Shape shape_of(const fv_tensor& tensor) { return {tensor.shape, tensor.shape + tensor.rank}; }

std::string to_string(const Shape& shape) {
  std::string text;
  for (int64_t size : shape) text += join(text.empty() ? "" : ", ", size);
  return "[" + text + "]";
}

int64_t element_count(const fv_tensor& tensor) {
  return std::accumulate(tensor.shape, tensor.shape + tensor.rank, int64_t{1}, std::multiplies<>());
}

size_t element_bytes(fv_dtype dtype) { return kTypeBytes[dtype]; }
size_t byte_count(const fv_tensor& tensor) {
  return element_count(tensor) * element_bytes(tensor.dtype);
}
const char* name_of(fv_dtype dtype) { return kTypeNames[dtype]; }
fv_dtype parse_dtype(const std::string& name) {
  return parse_enum<fv_dtype>("dtype", name, kTypeNames);
}
bool is_floating(fv_dtype dtype) { return dtype <= FV_BFLOAT16; }

fv_tensor slice_of(fv_tensor tensor, int64_t first, int64_t count) {
  tensor.shape[0] = 1;
  tensor.data = static_cast<const char*>(tensor.data) + first * byte_count(tensor);
  tensor.shape[0] = count;
  return tensor;
}

void read_floats(const fv_tensor& tensor, int64_t first, int64_t count, float* out) {
  if (tensor.dtype == FV_FLOAT32) {
    std::memcpy(out, static_cast<const float*>(tensor.data) + first, count * sizeof(float));
    return;
  }
  const uint16_t* halves = static_cast<const uint16_t*>(tensor.data) + first;
  if (tensor.dtype == FV_FLOAT16) {
    for (int64_t i = 0; i < count; ++i) out[i] = widen_float16(halves[i]);
  } else {
    for (int64_t i = 0; i < count; ++i) out[i] = widen_bfloat16(halves[i]);
  }
}

std::vector<float> read_floats(const fv_tensor& tensor) {
  std::vector<float> values(element_count(tensor));
  read_floats(tensor, 0, values.size(), values.data());
  return values;
}

}  // namespace fused_vit
