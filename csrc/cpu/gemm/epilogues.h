// Where a product's results go. Gemm calls epilogue(row, column, values) for each kLanes columns of
// a row, with scale and bias applied, and epilogue.prefetch(row, column) a tile's time before.
#pragma once

#include "cpu/gemm/operand_writer.h"

namespace fused_vit::cpu::FUSED_VIT_ISA {

// As float32 rows, added to a residual if there is one.
struct StoreRows {
  FUSED_VIT_INLINE void prefetch(int row, int column) const {
    __builtin_prefetch((target.residual ? target.residual : target.data) + row * target.stride +
                       column);
  }

  FUSED_VIT_INLINE void operator()(int row, int column, Vec value) const {
    const int64_t at = row * target.stride + column;
    if (target.residual) value += load(target.residual + at, width - column);
    store(target.data + at, value, width - column);
  }

  RowTarget target;
  int width;
};

// Through an activation, as the left operand of the next product.
template <class Engine, Vec (*Activate)(Vec)>
struct StoreOperand {
  FUSED_VIT_INLINE void prefetch(int, int) const {}

  FUSED_VIT_INLINE void operator()(int row, int column, Vec value) const {
    // The last panel's padding can reach further than the operand's.
    if (Engine::kTileCols > Engine::kGroup && column >= out.left.padded_depth()) return;
    out.store(row, column, Activate(value));
  }

  OperandWriter<Engine> out;
};

}  // namespace fused_vit::cpu::FUSED_VIT_ISA
