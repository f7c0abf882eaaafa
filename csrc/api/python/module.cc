// The core for Python, without Paddle. Tensors are (address, dtype, shape), so that NumPy or any
// other library can hold the memory.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <optional>
#include <tuple>

#include "api/c/fused_vit.h"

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
                  uintptr_t stream, uintptr_t layer_seconds, int threads) {
  fv_call call{};
  call.input = view(input);
  if (positions) call.positions = view(*positions);
  call.threads = threads != 0 ? threads : fv_num_threads();
  call.stream = reinterpret_cast<void*>(stream);
  call.layer_seconds = reinterpret_cast<double*>(layer_seconds);
  return call;
}

std::vector<float*> pointers(const std::vector<uintptr_t>& addresses, size_t expected) {
  if (addresses.size() != expected) throw py::value_error("Each result needs one address.");
  std::vector<float*> all;
  for (const uintptr_t address : addresses) all.push_back(reinterpret_cast<float*>(address));
  return all;
}

std::vector<int64_t> sizes_of(const fv_shape& shape) {
  return {shape.sizes, shape.sizes + shape.rank};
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

void balance(const std::string& program, const std::vector<RawTensor>& weights,
             const std::vector<uintptr_t>& out) {
  check(fv_balance(program.c_str(), views(weights).data(), static_cast<int>(weights.size()),
                   pointers(out, weights.size()).data()));
}

std::string translate_format_1(const std::string& description, const std::vector<int>& readout,
                               const std::vector<RawTensor>& weights) {
  const char* program;
  check(fv_translate_format_1(description.c_str(), readout.data(), static_cast<int>(readout.size()),
                              views(weights).data(), static_cast<int>(weights.size()), &program));
  return program;
}

std::string gemm_plan(const char* precision, int rows, int inputs, int outputs, int threads) {
  const char* text;
  check(fv_gemm_plan(precision, rows, inputs, outputs, threads, &text));
  return text;
}

void checksum(const std::vector<RawTensor>& tensors, uintptr_t sums, int device, uintptr_t stream) {
  check(fv_checksum(views(tensors).data(), static_cast<int>(tensors.size()),
                    reinterpret_cast<uint64_t*>(sums), {device, reinterpret_cast<void*>(stream)}));
}

// Returns the shapes of the codes and the scales, and fills them if their addresses are given.
auto quantize(const char* precision, const RawTensor& weight, uintptr_t codes, uintptr_t scales) {
  const fv_tensor floats = view(weight);
  fv_shape codes_shape, scales_shape;
  check(fv_quantize(precision, &floats, &codes_shape, &scales_shape, reinterpret_cast<void*>(codes),
                    reinterpret_cast<void*>(scales)));
  return std::make_pair(sizes_of(codes_shape), sizes_of(scales_shape));
}

class Model {
 public:
  Model(const std::string& program, const std::vector<RawTensor>& weights, int device,
        const std::optional<std::vector<uint64_t>>& versions, const Model* donor) {
    if (versions && versions->size() != weights.size())
      throw py::value_error("Each weight needs one version.");
    const std::vector<fv_tensor> tensors = views(weights);
    fv_source source{};
    source.program = program.c_str();
    source.weights = tensors.data();
    source.weight_count = static_cast<int>(tensors.size());
    source.place = {device, nullptr};
    source.versions = versions ? versions->data() : nullptr;
    source.donors = donor ? &donor->model_ : nullptr;
    source.donor_count = donor ? 1 : 0;
    check(fv_model_create(&source, &model_));
  }
  Model(const Model&) = delete;
  ~Model() { fv_model_destroy(model_); }

  std::pair<std::vector<std::vector<int64_t>>, size_t> plan(const fv_call& call) const {
    std::vector<fv_shape> outputs(fv_model_output_count(model_));
    size_t workspace_bytes;
    check(fv_model_plan(model_, &call, outputs.data(), &workspace_bytes));
    std::vector<std::vector<int64_t>> shapes(outputs.size());
    std::transform(outputs.begin(), outputs.end(), shapes.begin(), sizes_of);
    return {shapes, workspace_bytes};
  }

  void run(const fv_call& call, const std::vector<uintptr_t>& outputs, uintptr_t workspace,
           size_t bytes) const {
    check(fv_model_run(model_, &call, pointers(outputs, fv_model_output_count(model_)).data(),
                       reinterpret_cast<void*>(workspace), bytes));
  }

 private:
  fv_model* model_ = nullptr;
};

}  // namespace

PYBIND11_MODULE(FUSED_VIT_MODULE, module) {
  const auto without_gil = py::call_guard<py::gil_scoped_release>();

  py::class_<fv_call>(module, "Call", py::module_local())
      .def(py::init(&make_call), "input"_a, "positions"_a = py::none(), "stream"_a = 0,
           "layer_seconds"_a = 0, "threads"_a = 0);
  py::class_<Model>(module, "Model", py::module_local())
      .def(py::init<const std::string&, const std::vector<RawTensor>&, int,
                    const std::optional<std::vector<uint64_t>>&, const Model*>(),
           "program"_a, "weights"_a, "device"_a = int{FV_CPU}, "versions"_a = py::none(),
           "donor"_a = py::none())
      .def("plan", &Model::plan)
      .def("run", &Model::run, "call"_a, "outputs"_a, "workspace"_a = 0, "workspace_bytes"_a = 0,
           without_gil);

  module.def("translate_format_1", translate_format_1, "description"_a, "readout"_a, "weights"_a);
  module.def("gemm_plan", gemm_plan, "precision"_a, "rows"_a, "inputs"_a, "outputs"_a, "threads"_a);
  module.def("choose", choose, "precision"_a, "dtype"_a = "float32", "device"_a = int{FV_CPU});
  module.def("balance", balance, "program"_a, "weights"_a, "out"_a);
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
