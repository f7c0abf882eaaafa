// Runs the Paddle op's GPU branch on stand-ins for Paddle's GPU functions and for the core. They
// follow Paddle's source in what matters here: the thread's current device decides where memory is
// taken and whose stream is used. Device memory is host memory, and each step is written down.
#include <cstring>
#include <string>

#include "api/paddle/run.h"

namespace {

using paddle::Tensor;

int current_device;
bool capturing;
std::string steps;

void note(const std::string& step) { steps += step + "\n"; }

// Each device's stream is its number, plus one since null is the default stream.
std::string stream_name(const void* stream) {
  return stream ? "stream " + std::to_string(reinterpret_cast<intptr_t>(stream) - 1) : "no stream";
}

std::string name_of(const phi::Place& place) {
  if (place.GetType() == phi::AllocationType::GPUPINNED) return "pinned";
  if (place.GetType() == phi::AllocationType::CPU) return "cpu";
  return "gpu" + std::to_string(place.GetDeviceId());
}

phi::Place place_named(const std::string& name) {
  if (name == "pinned") return phi::GPUPinnedPlace();
  if (name == "cpu") return phi::CPUPlace();
  return phi::GPUPlace(name.back() - '0');
}

std::map<const void*, std::string> places;  // of all memory

Tensor allocate(int64_t count, phi::DataType dtype, const phi::Place& place) {
  const size_t bytes = count * phi::SizeOf(dtype);
  const auto memory = std::make_shared<phi::Allocation>(
      std::calloc(bytes, 1), bytes, [](phi::Allocation* memory) { std::free(memory->ptr()); },
      place);
  places[memory->ptr()] = name_of(place);
  return Tensor(std::make_shared<phi::DenseTensor>(
      memory, phi::DenseTensorMeta(dtype, common::make_ddim({count}))));
}

}  // namespace

namespace phi::backends::gpu {
int GetCurrentDeviceId() { return current_device; }
void SetDeviceId(int device) { current_device = device; }
void GpuStreamSync(gpuStream_t stream) { note("wait for " + stream_name(stream)); }
}  // namespace phi::backends::gpu

gpuStream_t Tensor::stream() const {
  return reinterpret_cast<gpuStream_t>(intptr_t{current_device + 1});
}

Tensor Tensor::copy_to(const phi::Place& to, bool blocking) const {
  note("copy " + name_of(place()) + " to " + name_of(to) + " on " +
       stream_name(blocking ? nullptr : stream()));
  return allocate(numel(), dtype(), to);
}

Tensor paddle::experimental::empty(const IntArray& shape, DataType dtype, const Place& place,
                                   paddle::optional<Tensor*>) {
  const bool on_gpu = place.GetType() == phi::AllocationType::GPU;
  return allocate(shape[0], dtype, on_gpu ? phi::GPUPlace(current_device) : place);
}

fv_status fv_require_cuda(int) { return FV_OK; }
fv_status fv_model_create(const fv_source*, fv_model** model) {
  *model = reinterpret_cast<fv_model*>(&steps);
  return FV_OK;
}
void fv_model_destroy(fv_model*) {}
int fv_model_output_count(const fv_model*) { return 1; }

fv_status fv_is_capturing(fv_place, int* result) {
  *result = capturing;
  return FV_OK;
}

fv_status fv_checksum(const fv_tensor*, int, uint64_t* sums, fv_place place) {
  note("checksums into " + places[sums] + " on " + stream_name(place.stream));
  return FV_OK;
}

fv_status fv_model_plan(const fv_model*, const fv_call*, fv_shape* outputs, size_t* bytes) {
  outputs[0] = {1, {4}};
  *bytes = 64;
  return FV_OK;
}

fv_status fv_model_run(const fv_model*, const fv_call* call, float* const* outputs, void* workspace,
                       size_t) {
  note("run " + places[call->input.data] + " and " + places[call->positions.data] + " into " +
       places[outputs[0]] + " with " + (workspace ? places[workspace] : "no") + " workspace on " +
       stream_name(call->stream));
  return FV_OK;
}

// The steps of one call, a line each, while GPU 0 is current.
extern "C" const char* run_op(const char* weights_on, const char* input_on, bool captured) {
  steps.clear();
  current_device = 0;
  capturing = captured;
  const auto tensor = [](const char* place) {
    return allocate(4, phi::DataType::FLOAT32, place_named(place));
  };
  const Tensor input = tensor(input_on), positions = tensor(input_on);
  try {
    fused_vit::run({input, &positions, {tensor(weights_on)}, /*vouched=*/false}, "",
                   [](const std::vector<fv_tensor>&) { return std::string(); });
  } catch (const common::enforce::EnforceNotMet& error) {
    note(error.what());
  }
  note("gpu" + std::to_string(current_device) + " is current");
  return steps.c_str();
}
