// Compiled once for each instruction set, with FUSED_VIT_TIER as its name and namespace.
#include "cpu/attention.h"
#include "cpu/gemm.h"
#include "cpu/layer_norm.h"
#include "cpu/rounding.h"

#if defined(FUSED_VIT_TILES)
#include "cpu/engine_amx.h"
#elif FUSED_VIT_LANES == 8
#include "cpu/engine_paired.h"
#else
#include "cpu/engine_fma.h"
#endif

namespace fused_vit::cpu::FUSED_VIT_TIER {

template <class Engine>
class EngineKernels final : public Kernels {
 public:
  constexpr EngineKernels(const char* name, Engine engine) : name_(name), engine_(engine) {}

  const char* name() const override { return name_; }

  size_t operand_bytes(int rows, int depth) const override {
    return Gemm<Engine>::operand_bytes(rows, depth);
  }
  size_t packed_bytes(int inputs, int outputs) const override {
    return Weights<Engine>::bytes(inputs, outputs);
  }
  void pack(const LinearReader& linear, void* packed, int threads) const override {
    FUSED_VIT_TIER::pack(engine_, linear, packed, threads);
  }

  void layer_norm(const RowSource& in, const NormView& norm, const Operand& out,
                  int threads) const override {
    FUSED_VIT_TIER::layer_norm(engine_, in, norm, out, threads);
  }
  void layer_norm(const RowSource& in, const NormView& norm, bool mean, float* out,
                  int threads) const override {
    if (mean) return mean_of_layer_norm(in, norm, out, threads);
    FUSED_VIT_TIER::layer_norm(in, norm, out, threads);
  }

  void gemm(const Operand& in, const PackedLinear& linear, const RowTarget& out,
            int threads) const override {
    Gemm<Engine>(in, linear).run(out.first, out.last, StoreRows{out, linear.outputs}, threads);
  }
  void gemm(const Operand& in, const PackedLinear& linear, Activation activation,
            const Operand& out, int threads) const override {
    const Gemm<Engine> gemm(in, linear);
    const Left<Engine> left(out.data, out.depth);
    if (activation == Activation::kGelu) {
      gemm.run(0, linear.outputs, StoreOperand<Engine, gelu>{engine_, left}, threads);
    } else {
      gemm.run(0, linear.outputs, StoreOperand<Engine, quick_gelu>{engine_, left}, threads);
    }
  }

  int head_stride(int head_size) const override { return Attention<Engine>::head_stride(head_size); }
  size_t attention_scratch_bytes(int keys, int head_size, int threads) const override {
    return threads * Attention<Engine>::thread_bytes(keys, head_size);
  }
  void attention(const AttentionInput& in, const Operand& out, void* scratch,
                 int threads) const override {
    Attention<Engine>::run(engine_, in, out, scratch, threads);
  }

  double multiply_in_cache() const override {
    using Element = typename Engine::Element;
    constexpr int kRows = Engine::kTileRows, kCols = Engine::kTileCols;
    constexpr int kDepth = 128, kRepeats = 1000;
    alignas(kCacheLine) Element left_memory[Left<Engine>::elements(kRows, kDepth)];
    alignas(kCacheLine) char right[Right<Engine>::bytes(kDepth, kCols)];
    alignas(kCacheLine) float sums[kRows][kCols];
    // Ordinary numbers in every type; zeros would let the core run at a higher clock.
    std::memset(left_memory, 0x3d, sizeof left_memory);
    std::memset(right, 0x3e, sizeof right);
    const Left<Engine> left(left_memory, kDepth);
    [[maybe_unused]] const typename Engine::Session session;
    for (int i = 0; i < kRepeats; ++i) {
      Engine::multiply({left.data, left.strip_stride(), Right<Engine>(right, kDepth).data,
                        left.groups, kRows, sums[0], kCols, false});
      asm volatile("" : : "r"(sums) : "memory");
    }
    return 2.0 * kRows * kCols * kDepth * kRepeats;
  }

 private:
  const char* name_;
  Engine engine_;
};

#if defined(FUSED_VIT_TILES)
const Kernels* choose(Precision precision) {
  static constexpr EngineKernels<AmxEngine<1>> kBf16("amx", {});
  static constexpr EngineKernels<AmxEngine<2>> kBf16x3("amx", {});
  if (precision == Precision::kBf16) return &kBf16;
  return precision == Precision::kBf16x3 ? &kBf16x3 : nullptr;
}
#else
template <class Engine>
const Kernels* with_rounding(const char* name, Precision precision) {
  static const EngineKernels<Engine> kinds[] = {{name, {{Precision::kFp32}}},
                                                {name, {{Precision::kBf16x3}}},
                                                {name, {{Precision::kBf16}}},
                                                {name, {{Precision::kFp16}}}};
  return &kinds[static_cast<int>(precision) - static_cast<int>(Precision::kFp32)];
}

const Kernels* choose(Precision precision) {
#if FUSED_VIT_LANES == 8
  if (has_spare_adders()) return with_rounding<PairedEngine>("avx2-paired", precision);
#endif
  return with_rounding<FmaEngine>(FUSED_VIT_TIER_NAME, precision);
}
#endif

}  // namespace fused_vit::cpu::FUSED_VIT_TIER
