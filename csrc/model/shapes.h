// The shapes that one call gives the results of a program's layers. Whatever is wrong with a call's
// input is refused here.
#pragma once

#include "base/tensor.h"
#include "model/program.h"

namespace fused_vit {

// Of one item of the batch.
struct ItemShape {
  int tokens, dim;
  int rank;  // 2: [tokens, dim]. 1: [dim], and tokens is 1. 0: one number, or with a dim of 0
             // nothing.

  int64_t floats() const { return int64_t{tokens} * dim; }
  bool operator==(const ItemShape& o) const {
    return tokens == o.tokens && dim == o.dim && rank == o.rank;
  }
};

struct LayerShapes {
  ItemShape in, out;
  TokenRange keep;  // of in's tokens; the count is never 0 here
};

struct CallShapes {
  CallShapes(const Program& program, const fv_call& call);

  int64_t items() const;
  Shape with_batch(const ItemShape& item) const;

  // The axes that count items, which don't depend on each other. Items are images, or single rows
  // if no layer looks at more than one token.
  Shape batch;
  std::vector<LayerShapes> layers;
};

}  // namespace fused_vit
