// The C interface: picks the device, and turns exceptions into statuses.
#include "api/c/fused_vit.h"

#include <algorithm>
#include <cstring>

#include "base/pages.h"
#include "base/thread_pool.h"
#include "cpu/device.h"
#include "cpu/dispatch.h"
#include "cuda/dispatch.h"
#include "model/balance.h"
#include "model/format1.h"
#include "model/self_check.h"

using namespace fused_vit;

struct fv_model {
  std::unique_ptr<Model> model;
  int device;
};

namespace {

thread_local std::string last_error, last_text;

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
fv_dtype main_dtype(const std::vector<fv_tensor>& weights) {
  const auto size = [](const fv_tensor& t) { return is_floating(t.dtype) ? element_count(t) : 0; };
  const auto largest =
      std::max_element(weights.begin(), weights.end(),
                       [&](const fv_tensor& a, const fv_tensor& b) { return size(a) < size(b); });
  return largest == weights.end() ? FV_FLOAT32 : largest->dtype;
}

fv_shape to_c(const Shape& shape) {
  fv_shape result{static_cast<int>(shape.size()), {}};
  std::copy(shape.begin(), shape.end(), result.sizes);
  return result;
}

std::vector<float> self_check_on_cpu(Precision precision) {
  return self_check::run_on_host(*cpu::make_model(cpu::choose_kernels(precision, FV_FLOAT32, ""),
                                                  self_check::source(precision)));
}

std::unique_ptr<Model> make_model(ModelSource& source, fv_place place) {
  const Program& program = source.program;
  const fv_dtype dtype = main_dtype(source.weights.tensors);
  if (place.device == FV_CPU)
    return cpu::make_model(cpu::choose_kernels(program.precision, dtype, program.kernel), source);
  if (cuda::is_capturing(place)) refuse("Weights can't be packed while a CUDA graph is captured.");
  // Weights are read, checked and balanced on the host, wherever they run.
  source.weights.download = [=](const fv_tensor& tensor) { return cuda::download(tensor, place); };
  return cuda::make_model(source, dtype, place.device, self_check_on_cpu);
}

}  // namespace

fv_status fv_model_create(const fv_source* given, fv_model** model) {
  return guarded([&] {
    const std::vector<fv_tensor> weights(given->weights, given->weights + given->weight_count);
    ModelSource source{Program(given->program, weights), {weights}};
    if (given->versions) source.versions.assign(given->versions, given->versions + weights.size());
    for (int i = 0; i < given->donor_count; ++i)
      source.donors.push_back(given->donors[i]->model.get());
    *model = new fv_model{make_model(source, given->place), given->place.device};
  });
}

void fv_model_destroy(fv_model* model) { delete model; }

int fv_model_output_count(const fv_model* model) { return model->model->program().output_count(); }

fv_status fv_model_plan(const fv_model* model, const fv_call* call, fv_shape* outputs,
                        size_t* workspace_bytes) {
  return guarded([&] {
    const Model::Plan plan = model->model->plan(*call);
    for (const ItemShape& item : plan.schedule.outputs)
      *outputs++ = to_c(plan.schedule.shapes.with_batch(item));
    *workspace_bytes = plan.workspace_bytes;
  });
}

fv_status fv_model_run(const fv_model* model, const fv_call* call, float* const* outputs,
                       void* workspace, size_t workspace_bytes) {
  return guarded([&] {
    const Model::Plan plan = model->model->plan(*call);
    if (workspace) return model->model->run(plan, *call, outputs, workspace, workspace_bytes);
    if (model->device != FV_CPU) refuse("A model on a GPU needs a workspace there.");
    const KeptWorkspace kept(plan.workspace_bytes);
    model->model->run(plan, *call, outputs, kept.data(), plan.workspace_bytes);
  });
}

fv_status fv_translate_format_1(const char* description, const int* readout, int readout_count,
                                const fv_tensor* weights, int count, const char** program) {
  return guarded([&] {
    last_text = translate_format_1(description, {readout, readout + readout_count},
                                   {weights, weights + count});
    *program = last_text.c_str();
  });
}

fv_status fv_choose(const char* precision, fv_dtype weights, int device, int rank,
                    fv_choice* choice) {
  return guarded([&] {
    *choice = {};
    if (device == FV_CPU) {
      const auto choices = cpu::rank_kernels(parse_precision(precision), weights, rank + 1);
      if (static_cast<size_t>(rank) < choices.size())
        *choice = {choices[rank].format(), choices[rank].name};
    } else {
      const auto choices = cuda::rank_kernels(parse_precision(precision), weights, device);
      if (static_cast<size_t>(rank) < choices.size())
        *choice = {name_of(choices[rank].precision), choices[rank].kernel};
    }
  });
}

fv_status fv_balance(const char* text, const fv_tensor* tensors, int count, float* const* out) {
  return guarded([&] {
    const WeightSource source{{tensors, tensors + count}};
    const Program program(text, source.tensors);
    for (const LayerSpec& layer : program.layers) {
      LayerWeights weights(program, layer, source);
      balance(layer, weights);
      for (const WeightIndex index : layer.weights) {
        if (!out[index]) continue;
        if (!is_floating(weights[index].dtype)) refuse(program.names[index], " holds no floats.");
        read_floats(weights[index], 0, element_count(weights[index]), out[index]);
      }
    }
  });
}

fv_status fv_quantize(const char* precision, const fv_tensor* weight, fv_shape* codes_shape,
                      fv_shape* scales_shape, void* codes, void* scales) {
  return guarded([&] {
    const int bits = weight_bits(parse_precision(precision));
    if (bits == 0) refuse(precision, " is no quantised precision.");
    const auto is_side = [](int64_t size) { return size >= 1 && size <= kMaxSide; };
    if (!is_floating(weight->dtype) || weight->rank != 2 ||
        !std::all_of(weight->shape, weight->shape + 2, is_side)) {
      refuse("Only a matrix of floats can be quantised, but got ", name_of(weight->dtype), " ",
             to_string(shape_of(*weight)), ".");
    }
    Quantized quantized(bits, static_cast<int>(weight->shape[0]),
                        static_cast<int>(weight->shape[1]));
    *codes_shape = to_c(quantized.codes_shape());
    *scales_shape = to_c(quantized.scales_shape());
    if (!codes || !scales) return;
    quantized.fill_from(*weight);
    std::memcpy(codes, quantized.codes.data(), quantized.codes.size());
    std::memcpy(scales, quantized.scales.data(), quantized.scales.size() * sizeof(uint32_t));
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
      spans.push_back({static_cast<const char*>(tensor->data), byte_count(*tensor)});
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

int fv_num_threads(void) { return num_threads(); }

fv_status fv_set_num_threads(int threads) {
  return guarded([&] { set_num_threads(threads); });
}

fv_status fv_measure_ceiling(const char* precision, double* gflops) {
  return guarded([&] {
    *gflops = cpu::measure_ceiling(cpu::choose_kernels(parse_precision(precision), FV_FLOAT32, ""));
  });
}

fv_status fv_gemm_plan(const char* precision, int rows, int inputs, int outputs, int threads,
                       const char** text) {
  return guarded([&] {
    if (std::min({rows, inputs, outputs, threads}) < 1 || threads > kMaxThreads ||
        std::max({rows, inputs, outputs}) > kMaxSide) {
      refuse("A product has 1 to ", kMaxSide, " rows, inputs and outputs, and 1 to ", kMaxThreads,
             " threads.");
    }
    const cpu::Choice choice = cpu::choose_kernels(parse_precision(precision), FV_FLOAT32, "");
    const cpu::GemmPlan plan(choice.kernels->shape(), {rows, inputs, 0, outputs}, threads);
    *text = (last_text = plan.to_string()).c_str();
  });
}

const char* fv_last_error(void) { return last_error.c_str(); }
