// The core for Python, without Paddle. Tensors are (address, dtype, shape), so that NumPy or any
// other library can hold the memory.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <optional>
#include <tuple>

#include "core/fused_vit.h"

namespace py = pybind11;
using namespace pybind11::literals;

namespace {

using RawTensor = std::tuple<uintptr_t, std::string, std::vector<int64_t>>;

void check(fv_status status) {
  if (status == FV_INVALID_ARGUMENT) throw py::value_error(fv_last_error());
  if (status == FV_OUT_OF_MEMORY) throw std::bad_alloc();
  if (status != FV_OK) throw std::runtime_error(fv_last_error());
}

fv_dtype dtype_named(const std::string& name) {
  fv_dtype dtype;
  check(fv_dtype_named(name.c_str(), &dtype));
  return dtype;
}

fv_tensor view(const RawTensor& raw) {
  const auto& [address, dtype, shape] = raw;
  if (shape.size() > FV_MAX_RANK) throw py::value_error("The tensor has too many dimensions.");
  fv_tensor tensor{reinterpret_cast<const void*>(address),
                   dtype_named(dtype),
                   static_cast<int>(shape.size()),
                   {}};
  std::copy(shape.begin(), shape.end(), tensor.shape);
  return tensor;
}

fv_call make_call(const RawTensor& input, const std::optional<RawTensor>& positions,
                  std::tuple<int, int, bool> readout, uintptr_t stream, uintptr_t stage_seconds,
                  int threads) {
  const auto [first, count, mean] = readout;
  return {view(input),
          positions ? view(*positions) : fv_tensor{},
          {first, count, mean},
          threads != 0 ? threads : fv_num_threads(),
          reinterpret_cast<void*>(stream),
          reinterpret_cast<double*>(stage_seconds)};
}

std::vector<fv_tensor> views(const std::vector<RawTensor>& tensors) {
  std::vector<fv_tensor> all(tensors.size());
  std::transform(tensors.begin(), tensors.end(), all.begin(), view);
  return all;
}

using Choice = std::pair<std::string, std::string>;

Choice choose(const char* precision, const std::string& dtype, int device) {
  fv_choice choice;
  check(fv_choose(precision, dtype_named(dtype), device, 0, &choice));
  return {choice.precision, choice.kernel};
}

std::vector<Choice> choices(const char* precision, const std::string& dtype, int device) {
  std::vector<Choice> all;
  for (fv_choice choice;; all.emplace_back(choice.precision, choice.kernel)) {
    check(fv_choose(precision, dtype_named(dtype), device, static_cast<int>(all.size()), &choice));
    if (!choice.kernel) return all;
  }
}

void balance(const char* names, const std::vector<RawTensor>& weights, int heads) {
  check(fv_balance(names, views(weights).data(), static_cast<int>(weights.size()), heads));
}

void checksum(const std::vector<RawTensor>& tensors, uintptr_t sums, int device, uintptr_t stream) {
  check(fv_checksum(views(tensors).data(), static_cast<int>(tensors.size()),
                    reinterpret_cast<uint64_t*>(sums), {device, reinterpret_cast<void*>(stream)}));
}

// Returns the shapes of the codes and the scales, and fills them if their addresses are given.
auto quantize(const char* precision, const RawTensor& weight, uintptr_t codes_address,
              uintptr_t scales_address) {
  const fv_tensor floats = view(weight);
  fv_tensor codes{}, scales{};
  codes.data = reinterpret_cast<void*>(codes_address);
  scales.data = reinterpret_cast<void*>(scales_address);
  check(fv_quantize(precision, &floats, &codes, &scales));
  return std::make_pair(std::vector<int64_t>(codes.shape, codes.shape + codes.rank),
                        std::vector<int64_t>(scales.shape, scales.shape + scales.rank));
}

class Model {
 public:
  Model(const std::string& description, const std::vector<RawTensor>& weights, int device) {
    check(fv_model_create(description.c_str(), views(weights).data(),
                          static_cast<int>(weights.size()), {device, nullptr}, &model_));
  }
  Model(const Model&) = delete;
  ~Model() { fv_model_destroy(model_); }

  std::pair<std::vector<int64_t>, size_t> plan(const fv_call& call) const {
    fv_plan plan;
    check(fv_model_plan(model_, &call, &plan));
    return {{plan.shape, plan.shape + plan.rank}, plan.workspace_bytes};
  }

  void run(const fv_call& call, uintptr_t output, uintptr_t workspace, size_t bytes) const {
    check(fv_model_run(model_, &call, reinterpret_cast<float*>(output),
                       reinterpret_cast<void*>(workspace), bytes));
  }

 private:
  fv_model* model_ = nullptr;
};

}  // namespace

PYBIND11_MODULE(FUSED_VIT_MODULE, module) {
  const auto without_gil = py::call_guard<py::gil_scoped_release>();

  py::class_<fv_call>(module, "Call", py::module_local())
      .def(py::init(&make_call), "input"_a, "positions"_a, "readout"_a, "stream"_a = 0,
           "stage_seconds"_a = 0, "threads"_a = 0);
  py::class_<Model>(module, "Model", py::module_local())
      .def(py::init<const std::string&, const std::vector<RawTensor>&, int>(), "description"_a,
           "weights"_a, "device"_a = int{FV_CPU})
      .def("plan", &Model::plan)
      .def("run", &Model::run, "call"_a, "output"_a, "workspace"_a = 0, "workspace_bytes"_a = 0,
           without_gil);

  module.def("choose", choose, "precision"_a, "dtype"_a = "float32", "device"_a = int{FV_CPU});
  module.def("balance", balance, "names"_a, "weights"_a, "heads"_a);
  module.def("checksum", checksum, "tensors"_a, "sums"_a, "device"_a = int{FV_CPU}, "stream"_a = 0);
  module.def("choices", choices, "precision"_a, "dtype"_a = "float32", "device"_a = int{FV_CPU});
  module.def("quantize", quantize, "precision"_a, "weight"_a, "codes"_a = 0, "scales"_a = 0);
  module.def("isa", [] {
    const char* name;
    check(fv_isa(&name));
    return name;
  });
  module.def("cuda_version", fv_cuda_version);
  module.def("cuda_absence", fv_cuda_absence);
  module.def("num_threads", fv_num_threads);
  module.def("set_num_threads", [](int threads) { check(fv_set_num_threads(threads)); });
  module.def("measure_ceiling", [](const char* precision) {
    double gflops;
    check(fv_measure_ceiling(precision, &gflops));
    return gflops;
  });
}
