// The C interface: picks the backend, and turns exceptions into statuses.
#include "core/fused_vit.h"

#include <algorithm>
#include <cstring>

#include "core/model.h"
#include "cpu/backend.h"
#include "cpu/pages.h"
#include "cpu/thread_pool.h"
#include "cpu/tiers.h"
#include "cuda/backend.h"

using namespace fused_vit;

struct fv_model {
  std::unique_ptr<Model> model;
  int device;
};

namespace {

thread_local std::string last_error;

template <class Body>
fv_status guarded(Body body) noexcept {
  try {
    body();
    return FV_OK;
  } catch (const std::invalid_argument& error) {
    last_error = error.what();
    return FV_INVALID_ARGUMENT;
  } catch (const std::bad_alloc&) {
    last_error = "Out of memory.";
    return FV_OUT_OF_MEMORY;
  } catch (const std::exception& error) {
    last_error = error.what();
    return FV_FAILED;
  }
}

// The type of the largest weight, which is a matrix: norms may stay float32 in a float16 model.
fv_dtype main_dtype(const fv_tensor* weights, int count) {
  const auto size = [](const fv_tensor& t) { return is_floating(t.dtype) ? element_count(t) : 0; };
  return std::max_element(weights, weights + count,
                          [&](const fv_tensor& a, const fv_tensor& b) { return size(a) < size(b); })
      ->dtype;
}

}  // namespace

fv_status fv_model_create(const char* text, const fv_tensor* tensors, int count, fv_place place,
                          fv_model** model) {
  return guarded([&] {
    // Weights are read and checked on the host, wherever they run.
    std::vector<fv_tensor> on_host(tensors, tensors + count);
    std::vector<std::vector<char>> copies;
    if (place.device != FV_CPU) {
      for (fv_tensor& tensor : on_host)
        tensor.data = copies.emplace_back(cuda::download(tensor, place)).data();
    }
    Description description(text);
    const Precision precision = parse_precision(description.take<std::string>("precision"));
    NamedWeights weights(description.take<std::string>("weights"), on_host.data(), count,
                         weight_bits(precision));
    const std::string kernel = description.take<std::string>("kernel", "");
    const fv_dtype dtype = main_dtype(tensors, count);
    auto backend = place.device == FV_CPU
                       ? cpu::make_backend(cpu::choose_kernels(precision, dtype, kernel))
                       : cuda::make_backend(precision, dtype, place.device, kernel);
    const std::string op = description.take<std::string>("op");
    auto built = op == "encoder" ? make_encoder(description, weights, std::move(backend))
                                 : make_single_stage(op, description, weights, std::move(backend));
    description.check_all_taken();
    weights.check_all_taken();
    *model = new fv_model{std::move(built), place.device};
  });
}

void fv_model_destroy(fv_model* model) { delete model; }

fv_status fv_model_plan(const fv_model* model, const fv_call* call, fv_plan* plan) {
  return guarded([&] { *plan = model->model->plan(*call); });
}

fv_status fv_model_run(const fv_model* model, const fv_call* call, float* output, void* workspace,
                       size_t workspace_bytes) {
  return guarded([&] {
    if (workspace) return model->model->run(*call, output, workspace, workspace_bytes);
    if (model->device != FV_CPU) refuse("A model on a GPU needs a workspace there.");
    const size_t bytes = model->model->plan(*call).workspace_bytes;
    const cpu::KeptWorkspace kept(bytes);
    model->model->run(*call, output, kept.data(), bytes);
  });
}

fv_status fv_choose(const char* precision, fv_dtype weights, int device, int rank,
                    fv_choice* choice) {
  return guarded([&] {
    *choice = {};
    if (device == FV_CPU) {
      const auto choices = cpu::rank_kernels(parse_precision(precision), weights, rank + 1);
      if (static_cast<size_t>(rank) < choices.size())
        *choice = {choices[rank].format(), choices[rank].kernels->name()};
    } else {
      const auto choices = cuda::rank_kernels(parse_precision(precision), weights, device);
      if (static_cast<size_t>(rank) < choices.size())
        *choice = {name_of(choices[rank].precision), choices[rank].kernel};
    }
  });
}

fv_status fv_balance(const char* names, fv_tensor* tensors, int count, int heads) {
  return guarded([&] {
    const NamedWeights weights(names, tensors, count, 0);
    Balance balance;
    if (weights.has("attn.qkv.weight"))
      balance = balance_attention(weights, "", weights.size("attn.qkv.weight", 2, 0), heads);
    if (weights.has("mlp.fc1.weight"))
      balance.merge(balance_ffn(weights, "", weights.size("mlp.fc1.weight", 2, 0)));
    for (const auto& [name, factors] : balance) {
      const fv_tensor& weight = weights.peek(name, shape_of(weights.peek(name)), FV_FLOAT32);
      factors.apply(weight, static_cast<float*>(const_cast<void*>(weight.data)));
    }
  });
}

fv_status fv_quantize(const char* precision, const fv_tensor* weight, fv_tensor* codes,
                      fv_tensor* scales) {
  return guarded([&] {
    const int bits = weight_bits(parse_precision(precision));
    if (bits == 0) refuse(precision, " is no quantised precision.");
    const NamedWeights named("weight", weight, 1, bits);
    if (!is_floating(weight->dtype)) refuse("Only floats can be quantised.");
    Quantized quantized(bits, named.size("weight", 2, 0), named.size("weight", 2, 1));
    if (codes->data) quantized.fill_from(*weight);
    const auto write = [](fv_tensor* to, fv_dtype dtype, const Shape& shape, const auto& values) {
      *to = make_tensor(to->data, dtype, shape);
      if (to->data)
        std::memcpy(const_cast<void*>(to->data), values.data(), values.size() * sizeof values[0]);
    };
    write(codes, FV_INT8, quantized.codes_shape(), quantized.codes);
    write(scales, quantized.scales_dtype(), quantized.scales_shape(), quantized.scales);
  });
}

fv_status fv_dtype_named(const char* name, fv_dtype* dtype) {
  return guarded([&] { *dtype = parse_dtype(name); });
}

fv_status fv_isa(const char** name) {
  return guarded([&] { *name = cpu::name_of(cpu::best_isa()); });
}

int fv_cuda_version(void) { return cuda::version(); }
const char* fv_cuda_absence(void) { return cuda::absence(); }

fv_status fv_require_cuda(int major) {
  return guarded([&] {
    if (cuda::version() / 1000 == major) return;
    refuse("Paddle was built with CUDA ", major, ", but paddle_fused_vit with CUDA ",
           cuda::version() / 1000, ". Put nvcc ", major, " on the PATH. ", cuda::kRebuildAdvice);
  });
}

fv_status fv_checksum(const fv_tensor* tensors, int count, uint64_t* sums, fv_place place) {
  return guarded([&] {
    std::vector<Bytes> spans;
    for (const fv_tensor* tensor = tensors; tensor != tensors + count; ++tensor) {
      spans.push_back({static_cast<const char*>(tensor->data),
                       element_count(*tensor) * element_bytes(tensor->dtype)});
    }
    place.device == FV_CPU ? checksum(spans, sums) : cuda::checksum(spans, sums, place);
  });
}

fv_status fv_spoil_if_changed(const uint64_t* sums, int count, uint64_t total, float* output,
                              int64_t output_count, fv_place place) {
  return guarded([&] { cuda::spoil_if_changed(sums, count, total, output, output_count, place); });
}

fv_status fv_is_capturing(fv_place place, int* capturing) {
  return guarded([&] { *capturing = place.device != FV_CPU && cuda::is_capturing(place); });
}

int fv_num_threads(void) { return cpu::num_threads(); }

fv_status fv_set_num_threads(int threads) {
  return guarded([&] { cpu::set_num_threads(threads); });
}

fv_status fv_measure_ceiling(const char* precision, double* gflops) {
  return guarded([&] {
    *gflops = cpu::measure_ceiling(cpu::choose_kernels(parse_precision(precision), FV_FLOAT32, ""));
  });
}

const char* fv_last_error(void) { return last_error.c_str(); }
