#include "model/model.h"

#include <algorithm>

#include "base/thread_pool.h"

namespace fused_vit {
namespace {

// A workspace is [the schedule's buffers][the scratch of whichever layer is running].
std::vector<float*> take_buffers(Arena& arena, const Schedule& schedule, int items) {
  std::vector<float*> buffers;
  for (const int64_t floats : schedule.buffer_floats)
    buffers.push_back(arena.take<float>(floats * items));
  return buffers;
}

// With one axis for the items, however many the caller's tensor has.
fv_tensor input_by_item(const fv_tensor& input, const CallShapes& shapes) {
  Shape shape{shapes.items()};
  shape.insert(shape.end(), input.shape + shapes.batch.size(), input.shape + input.rank);
  return make_tensor(input.data, input.dtype, shape);
}

}  // namespace

size_t Model::workspace_bytes(const Schedule& schedule, const fv_call& call, int items) const {
  Arena arena;
  take_buffers(arena, schedule, items);
  return arena.used() + scratch_bytes({schedule, items, call});
}

Model::Plan Model::plan(const fv_call& call) const {
  if (call.threads < 1 || call.threads > kMaxThreads)
    refuse("threads must be 1 to ", kMaxThreads, ", but is ", call.threads, ".");
  Schedule schedule(program_, call);
  const int64_t items = schedule.shapes.items();
  int most_tokens = 1;
  for (const LayerShapes& layer : schedule.shapes.layers)
    most_tokens = std::max({most_tokens, layer.in.tokens, layer.out.tokens});

  const PassLimits most = limits(call.threads);
  int fits = 1;
  int too_many = static_cast<int>(std::min<int64_t>(items, most.rows / most_tokens)) + 1;
  while (fits + 1 < too_many) {
    const int middle = (fits + too_many) / 2;
    (workspace_bytes(schedule, call, middle) <= most.workspace_bytes ? fits : too_many) = middle;
  }
  const int pass_items = items == 0 ? 1 : static_cast<int>(ceil_div(items, ceil_div(items, fits)));
  const size_t bytes = workspace_bytes(schedule, call, pass_items) + Arena::kAlignment;
  return {std::move(schedule), pass_items, bytes};
}

void Model::run(const Plan& plan, const fv_call& call, float* const* outputs, void* workspace,
                size_t workspace_bytes) const {
  const Schedule& schedule = plan.schedule;
  const int64_t items = schedule.shapes.items();
  if (items == 0) return;
  if (!std::align(Arena::kAlignment, plan.workspace_bytes - Arena::kAlignment, workspace,
                  workspace_bytes)) {
    refuse("The workspace is smaller than fv_model_plan asked for.");
  }
  const fv_tensor input = input_by_item(call.input, schedule.shapes);
  for (int64_t first = 0; first < items; first += plan.pass_items) {
    Pass pass{schedule, static_cast<int>(std::min<int64_t>(plan.pass_items, items - first)), call};
    pass.call.input = slice_of(input, first, pass.items);
    for (size_t i = 0; i < schedule.outputs.size(); ++i)
      pass.outputs.push_back(outputs[i] + first * schedule.outputs[i].floats());
    Arena arena(workspace);
    pass.buffers = take_buffers(arena, schedule, pass.items);
    pass.scratch = arena.take(0);
    run_pass(pass);
  }
}

}  // namespace fused_vit
