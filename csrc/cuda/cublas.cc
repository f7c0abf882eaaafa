#include "cuda/cublas.h"

#include <memory>

#include "base/error.h"
#include "cuda/kernels/runtime.h"

namespace fused_vit::cuda {
namespace {

void check(cublasStatus_t status) {
  if (status == CUBLAS_STATUS_ALLOC_FAILED) throw std::bad_alloc();
  if (status != CUBLAS_STATUS_SUCCESS)
    throw std::runtime_error(join("cuBLASLt: ", cublasLtGetStatusString(status), "."));
}

cudaDataType_t type_of(const Matrix& matrix) {
  constexpr cudaDataType_t kTypes[] = {CUDA_R_32F, CUDA_R_16F, CUDA_R_16BF, CUDA_R_8I, CUDA_R_32I};
  return kTypes[static_cast<int>(matrix.type)];
}

template <class Value>
void set(cublasLtMatmulDesc_t operation, cublasLtMatmulDescAttributes_t attribute, Value value) {
  check(cublasLtMatmulDescSetAttribute(operation, attribute, &value, sizeof value));
}

template <class Value>
void set(cublasLtMatmulPreference_t preference, cublasLtMatmulPreferenceAttributes_t attribute,
         Value value) {
  check(cublasLtMatmulPreferenceSetAttribute(preference, attribute, &value, sizeof value));
}

// From CUDA 12.6 to 13.4, a result can be wrong if the depth is split into parts of whole pipeline
// stages and something is left over.
bool splits_soundly(const cublasLtMatmulAlgo_t& algorithm, int depth) {
  int32_t splits;
  size_t written;
  check(cublasLtMatmulAlgoConfigGetAttribute(&algorithm, CUBLASLT_ALGO_CONFIG_SPLITK_NUM, &splits,
                                             sizeof splits, &written));
  return splits <= 1 || depth % splits == 0 || depth / splits % 16 != 0;
}

// Never destroyed: that waits for the device, which would spoil a graph that is being captured.
cublasLtHandle_t handle_of(int device) {
  static std::mutex mutex;
  static std::map<int, cublasLtHandle_t> handles;
  std::lock_guard<std::mutex> lock(mutex);
  if (!handles[device]) check(cublasLtCreate(&handles[device]));
  return handles[device];
}

}  // namespace

Cublas::Cublas(int device, size_t workspace_bytes)
    : handle_(handle_of(device)), workspace_bytes_(workspace_bytes) {}

// cuBLASLt is column-major, so it computes out^T = weights * left^T. With the depth contiguous in
// both operands that is its "TN" form, the only one that it has for int8.
void Cublas::multiply(const Matrix& left, int rows, const void* weights, const void* bias,
                      const Matrix& out, bool adds, void* workspace, cudaStream_t stream) const {
  if (Recorder::active) {
    return Recorder::active->add([=](cudaStream_t later) {
      multiply(left, rows, weights, bias, out, adds, workspace, later);
    });
  }
  const bool integers = left.type == Type::kInt8;
  const int depth = left.stride();
  rows = padded_rows(rows);
  // Not by cublasLtMatmulDescInit, after which some mixes of versions ignore its attributes.
  cublasLtMatmulDesc_t operation;
  check(cublasLtMatmulDescCreate(&operation, integers ? CUBLAS_COMPUTE_32I : CUBLAS_COMPUTE_32F,
                                 integers ? CUDA_R_32I : CUDA_R_32F));
  const std::unique_ptr<cublasLtMatmulDescOpaque_t, decltype(&cublasLtMatmulDescDestroy)> owner(
      operation, cublasLtMatmulDescDestroy);
  set(operation, CUBLASLT_MATMUL_DESC_TRANSA, int32_t{CUBLAS_OP_T});
  if (bias) {
    set(operation, CUBLASLT_MATMUL_DESC_EPILOGUE, uint32_t{CUBLASLT_EPILOGUE_BIAS});
    set(operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias);
  }
  cublasLtMatrixLayoutOpaque_t a, b, d;
  check(cublasLtMatrixLayoutInit(&a, type_of(left), depth, out.width, depth));
  check(cublasLtMatrixLayoutInit(&b, type_of(left), depth, rows, depth));
  check(cublasLtMatrixLayoutInit(&d, type_of(out), out.width, rows, out.width));

  const cublasLtMatmulAlgo_t algorithm = [&] {
    const std::array<int, 6> key{
        rows,           out.width, depth, static_cast<int>(left.type), static_cast<int>(out.type),
        bias != nullptr};
    std::lock_guard<std::mutex> lock(mutex_);
    if (const auto known = algorithms_.find(key); known != algorithms_.end()) return known->second;
    cublasLtMatmulPreferenceOpaque_t preference;
    check(cublasLtMatmulPreferenceInit(&preference));
    set(&preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{workspace_bytes_});
    // A split depth must be summed in the compute type, not in a 16-bit output's.
    set(&preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
        uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
    constexpr int kCandidates = 8;
    cublasLtMatmulHeuristicResult_t best_first[kCandidates];
    int found = 0;
    check(cublasLtMatmulAlgoGetHeuristic(handle_, operation, &a, &b, &d, &d, &preference,
                                         kCandidates, best_first, &found));
    const auto* best = std::find_if(best_first, best_first + found, [&](const auto& candidate) {
      return splits_soundly(candidate.algo, depth);
    });
    if (best == best_first + found) check(CUBLAS_STATUS_NOT_SUPPORTED);
    return algorithms_[key] = best->algo;
  }();

  const float float_one = 1;
  const int32_t integer_one = 1, zero = 0;
  const void* one = integers ? static_cast<const void*>(&integer_one) : &float_one;
  check(cublasLtMatmul(handle_, operation, one, weights, &a, left.data, &b, adds ? one : &zero,
                       out.data, &d, out.data, &d, &algorithm, workspace, workspace_bytes_,
                       stream));
}

}  // namespace fused_vit::cuda
