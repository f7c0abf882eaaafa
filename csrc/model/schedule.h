// For one call: which layers have work to do, and where each result lies.
//
// A result that is an output is written straight into the caller's memory. The others share a few
// buffers, and a layer works in place when nothing needs its input afterwards.
#pragma once

#include "model/shapes.h"

namespace fused_vit {

struct Location {
  enum Kind { kInput, kOutput, kBuffer };

  Kind kind = kInput;
  int index = 0;  // which output or buffer
};

// A layer that computes. The others only give a new view of a result that is there already.
struct ScheduledLayer {
  int layer;  // its place in the program
  Location in, out;
  Location other;  // average only
  bool may_defer;  // see Stream
};

struct Schedule {
  Schedule(const Program& program, const fv_call& call);

  CallShapes shapes;
  std::vector<ScheduledLayer> layers;
  std::vector<ItemShape> outputs;
  std::vector<int64_t> buffer_floats;  // of each buffer, for one item
};

}  // namespace fused_vit
