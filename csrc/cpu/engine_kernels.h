// The Kernels interface for one engine.
#pragma once

#include "cpu/attention/attention.h"
#include "cpu/engines/ceiling.h"
#include "cpu/gemm/epilogues.h"
#include "cpu/gemm/gemm.h"
#include "cpu/gemm/layer_norm.h"

namespace fused_vit::cpu::FUSED_VIT_ISA {

template <class Engine>
class EngineKernels final : public Kernels {
  static_assert(keeps_contract<Engine>());

 public:
  constexpr explicit EngineKernels(Engine engine) : engine_(engine) {}

  const char* own_format() const override {
    if (Engine::kWidensWeights) return Engine::kWeightBits == 8 ? "weight_only_int8" : nullptr;
    return Engine::kInteger && Engine::kWeightBits == 0 ? "int16" : nullptr;
  }

  size_t operand_bytes(int rows, int depth) const override {
    return OperandWriter<Engine>::bytes(rows, depth);
  }
  size_t packed_bytes(int inputs, int outputs) const override {
    return WeightPanels<Engine>::bytes(inputs, outputs);
  }
  void pack(const LinearReader& linear, void* packed, int threads) const override {
    WeightPanels<Engine>({packed, linear.inputs, linear.outputs}).pack(engine_, linear, threads);
  }

  void layer_norm(const RowSource& in, const NormView& norm, const Operand& out,
                  int threads) const override {
    FUSED_VIT_ISA::layer_norm(in, norm, OperandWriter<Engine>(engine_, out), threads);
  }
  void layer_norm(const RowSource& in, const NormView& norm, float* out,
                  int threads) const override {
    FUSED_VIT_ISA::layer_norm(in, norm, out, threads);
  }
  void mean(const RowSource& in, float* out, int threads) const override {
    mean_of_tokens(in, out, threads);
  }

  EngineShape shape() const override { return Gemm<Engine>::kShape; }
  void gemm(const Operand& in, const PackedWeights& linear, const RowTarget& out,
            int threads) const override {
    Gemm<Engine>(engine_, in, linear)
        .run(out.first, out.last, StoreRows{out, linear.outputs}, threads);
  }
  void gemm(const Operand& in, const PackedWeights& linear, Activation activation,
            const Operand& out, int threads) const override {
    const Gemm<Engine> gemm(engine_, in, linear);
    const OperandWriter<Engine> writer(engine_, out);
    constexpr bool kFast = Engine::kFastActivations;
    switch (activation) {
      case Activation::kGelu:
        gemm.run(0, linear.outputs, StoreOperand<Engine, gelu<kFast>>{writer}, threads);
        break;
      case Activation::kQuickGelu:
        gemm.run(0, linear.outputs, StoreOperand<Engine, quick_gelu<kFast>>{writer}, threads);
        break;
    }
    for (int row = 0; row < out.rows; ++row)
      writer.pad_from(row, round_up(linear.outputs, Engine::kTileCols));
    writer.finish_all(threads);
  }

  int head_stride(int head_size) const override {
    return Attention<Engine>::head_stride(head_size);
  }
  size_t attention_scratch_bytes(int keys, int head_size, int threads) const override {
    return threads * Attention<Engine>::thread_bytes(keys, head_size);
  }
  void attention(const AttentionInput& in, const Operand& out, void* scratch,
                 int threads) const override {
    Attention<Engine>::run(engine_, in, {engine_, out}, scratch, threads);
  }

  double multiply_in_cache() const override { return multiply_in_l1<Engine>(); }

 private:
  Engine engine_;
};

}  // namespace fused_vit::cpu::FUSED_VIT_ISA
