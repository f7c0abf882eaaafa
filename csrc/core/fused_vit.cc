// The C interface: picks the backend, and turns exceptions into statuses.
#include "core/fused_vit.h"

#include <algorithm>

#include "core/model.h"
#include "cpu/backend.h"
#include "cpu/thread_pool.h"
#include "cpu/tiers.h"

using namespace fused_vit;

struct fv_model {
  std::unique_ptr<Model> model;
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

fv_status fv_model_create(const char* text, const fv_tensor* tensors, int count, fv_model** model) {
  return guarded([&] {
    Description description(text);
    NamedWeights weights(description.take<std::string>("weights"), tensors, count);
    const Precision precision = parse_precision(description.take<std::string>("precision"));
    auto backend = cpu::make_backend(cpu::choose_kernels(precision, main_dtype(tensors, count),
                                                         description.take<std::string>("isa", "")));
    const std::string op = description.take<std::string>("op");
    auto built = op == "encoder" ? make_encoder(description, weights, std::move(backend))
                                 : make_single_stage(op, description, weights, std::move(backend));
    description.check_all_taken();
    weights.check_all_taken();
    *model = new fv_model{std::move(built)};
  });
}

void fv_model_destroy(fv_model* model) { delete model; }

fv_status fv_model_plan(const fv_model* model, const fv_call* call, fv_plan* plan) {
  return guarded([&] { *plan = model->model->plan(*call); });
}

fv_status fv_model_run(const fv_model* model, const fv_call* call, float* output, void* workspace,
                       size_t workspace_bytes) {
  return guarded([&] { model->model->run(*call, output, workspace, workspace_bytes); });
}

fv_status fv_choose(const char* precision, fv_dtype weights, const char* isa, fv_choice* choice) {
  return guarded([&] {
    const cpu::Choice chosen = cpu::choose_kernels(parse_precision(precision), weights, isa);
    *choice = {name_of(chosen.precision), chosen.kernels->name()};
  });
}

fv_status fv_dtype_named(const char* name, fv_dtype* dtype) {
  return guarded([&] { *dtype = parse_dtype(name); });
}

fv_status fv_isa(const char** name) {
  return guarded([&] { *name = cpu::name_of(cpu::best_isa()); });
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
