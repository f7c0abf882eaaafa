#include "model/schedule.h"

#include <algorithm>

namespace fused_vit {
namespace {

// The call's input, or the result of a layer that computes.
struct Value {
  int layer = -1;
  int in = 0, other = 0;  // the values that it is made from
  std::optional<Location> location{};
  int readers = 0;
  int last_reader = 0;  // the last value that is made from this one
};

bool only_changes_the_view(const LayerSpec& layer, const LayerShapes& shapes) {
  if (std::holds_alternative<PoolSpec>(layer.details))
    return shapes.out.floats() == shapes.in.floats();  // all tokens, or the mean of the only one
  return std::holds_alternative<FlattenSpec>(layer.details);
}

// Follows the views back to the values, and gives each output its value.
std::vector<Value> find_values(const Program& program, const CallShapes& shapes,
                               std::vector<ItemShape>& outputs) {
  std::vector<Value> values(1);
  values[0].location = Location{Location::kInput};
  std::vector<int> value_after;  // for each layer, the value that it passes on
  int current = 0;
  for (size_t i = 0; i < program.layers.size(); ++i) {
    const auto& details = program.layers[i].details;
    const auto compute = [&](int other) {
      const int result = static_cast<int>(values.size());
      values.push_back({static_cast<int>(i), current, other});
      for (const int read : {current, other}) {
        values[read].readers += values[read].last_reader != result;
        values[read].last_reader = result;
      }
      current = result;
    };
    if (const auto* resume = std::get_if<ResumeSpec>(&details)) {
      current = value_after[resume->source];
    } else if (const auto* average = std::get_if<AverageSpec>(&details)) {
      compute(value_after[average->source]);
    } else if (std::holds_alternative<OutputSpec>(details)) {
      if (values[current].location) compute(current);  // a copy, of the input or another output
      values[current].location = Location{Location::kOutput, static_cast<int>(outputs.size())};
      outputs.push_back(shapes.layers[i].out);
    } else if (!only_changes_the_view(program.layers[i], shapes.layers[i])) {
      compute(current);
    }
    value_after.push_back(current);
  }
  return values;
}

// These read all that they need of a row before they write it.
bool can_work_in_place(const LayerSpec& layer, const LayerShapes& shapes) {
  return shapes.in == shapes.out && (std::holds_alternative<AttentionSpec>(layer.details) ||
                                     std::holds_alternative<FfnSpec>(layer.details) ||
                                     std::holds_alternative<NormSpec>(layer.details));
}

}  // namespace

Schedule::Schedule(const Program& program, const fv_call& call) : shapes(program, call) {
  std::vector<Value> values = find_values(program, shapes, outputs);
  std::vector<int> busy_until;  // for each buffer, its value's last reader
  for (int index = 1; index < static_cast<int>(values.size()); ++index) {
    Value& value = values[index];
    const Location in = *values[value.in].location;
    const LayerShapes& shape = shapes.layers[value.layer];
    if (!value.location) {
      const bool in_place = in.kind == Location::kBuffer && busy_until[in.index] == index &&
                            can_work_in_place(program.layers[value.layer], shape);
      const auto is_free = [&](int last_reader) { return last_reader < index; };
      const size_t buffer = in_place ? in.index
                                     : std::find_if(busy_until.begin(), busy_until.end(), is_free) -
                                           busy_until.begin();
      if (buffer == busy_until.size()) {
        busy_until.push_back(0);
        buffer_floats.push_back(0);
      }
      busy_until[buffer] = value.last_reader;
      buffer_floats[buffer] = std::max(buffer_floats[buffer], shape.out.floats());
      value.location = Location{Location::kBuffer, static_cast<int>(buffer)};
    }
    // Not past a view or into another shape, since a pending add has the rows of the layer that
    // left it.
    const bool may_defer = value.location->kind == Location::kBuffer && value.readers == 1 &&
                           value.last_reader == index + 1 && values[index + 1].in == index &&
                           values[index + 1].layer == value.layer + 1 &&
                           shapes.layers[value.layer + 1].in == shape.out;
    layers.push_back({value.layer, in, *value.location, *values[value.other].location, may_defer});
  }
}

}  // namespace fused_vit
