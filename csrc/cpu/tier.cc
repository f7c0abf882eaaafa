// Compiled once for each instruction set, with FUSED_VIT_TIER as its name and namespace.
#include "core/precision.h"
#include "cpu/attention.h"
#include "cpu/gemm.h"
#include "cpu/layer_norm.h"
#include "cpu/processor.h"

#if defined(FUSED_VIT_TILES)
#include "cpu/engine_amx.h"
#elif defined(FUSED_VIT_DOTS)
#include "cpu/engine_int8.h"
#include "cpu/engine_vnni16.h"
#else
#include "cpu/engine_int16.h"
#if FUSED_VIT_LANES >= 8
#include "cpu/engine_paired.h"
#endif
#endif

namespace fused_vit::cpu::FUSED_VIT_TIER {

template <class Engine>
class EngineKernels final : public Kernels {
 public:
  constexpr EngineKernels(const char* name, Engine engine) : name_(name), engine_(engine) {}

  const char* name() const override { return name_; }

  const char* own_format() const override {
    if (Engine::kWidensWeights) return Engine::kWeightBits == 8 ? "weight_only_int8" : nullptr;
    return Engine::kInteger && Engine::kWeightBits == 0 ? "int16" : nullptr;
  }

  size_t operand_bytes(int rows, int depth) const override {
    return RowWriter<Engine>::bytes(rows, depth);
  }
  size_t packed_bytes(int inputs, int outputs) const override {
    return Panels<Engine>::bytes(inputs, outputs);
  }
  void pack(const LinearReader& linear, void* packed, int threads) const override {
    Panels<Engine>({packed, linear.inputs, linear.outputs}).pack(engine_, linear, threads);
  }

  void layer_norm(const RowSource& in, const NormView& norm, const Operand& out,
                  int threads) const override {
    FUSED_VIT_TIER::layer_norm(in, norm, RowWriter<Engine>(engine_, out), threads);
  }
  void layer_norm(const RowSource& in, const NormView& norm, bool mean, float* out,
                  int threads) const override {
    if (mean) return mean_of_layer_norm(in, norm, out, threads);
    FUSED_VIT_TIER::layer_norm(in, norm, out, threads);
  }

  void gemm(const Operand& in, const PackedLinear& linear, const RowTarget& out,
            int threads) const override {
    Gemm<Engine>(engine_, in, linear)
        .run(out.first, out.last, StoreRows{out, linear.outputs}, threads);
  }
  void gemm(const Operand& in, const PackedLinear& linear, Activation activation,
            const Operand& out, int threads) const override {
    const Gemm<Engine> gemm(engine_, in, linear);
    const RowWriter<Engine> writer(engine_, out);
    if (activation == Activation::kGelu) {
      gemm.run(0, linear.outputs, StoreOperand<Engine, gelu<Engine::kCoarse>>{writer}, threads);
    } else {
      gemm.run(0, linear.outputs, StoreOperand<Engine, quick_gelu<Engine::kCoarse>>{writer},
               threads);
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

  double multiply_in_cache() const override {
    using Element = typename Engine::Element;
    constexpr int kRows = Engine::kTileRows, kCols = Engine::kTileCols;
    constexpr int kDepth = 512 / sizeof(Element) / Engine::kPlanes, kRepeats = 1000;
    struct Buffers {
      alignas(kCacheLine) Element left[Left<Engine>::elements(kRows, kDepth)];
      alignas(kCacheLine) char right[Right<Engine>::bytes(kDepth, kCols)];
      alignas(kCacheLine) float sums[kRows][kCols];
    };
    auto& [left_memory, right, sums] = on_thread_scratch<Buffers>();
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

template <class Engine>
const Kernels* kernels(const char* name) {
  static const EngineKernels<Engine> instance(name, {});
  return &instance;
}

// An engine of 16 bits serves bf16, and the weight-only precisions by widening.
template <class Engine>
const Kernels* sixteen_bits(const char* name, Precision precision) {
  if (precision == Precision::kBf16) return kernels<Engine>(name);
  if (precision == Precision::kWeightOnlyInt8) return kernels<WeightOnly<Engine, 8>>(name);
  return precision == Precision::kWeightOnlyInt4 ? kernels<WeightOnly<Engine, 4>>(name) : nullptr;
}

#if defined(FUSED_VIT_TILES)
Offers offer(Precision precision) {
  if (precision == Precision::kBf16x3) return {kernels<AmxEngine<2>>("amx")};
  if (precision == Precision::kInt8) return {kernels<AmxInt8Engine>("amx")};
  return {sixteen_bits<AmxEngine<1>>("amx", precision)};
}
#elif defined(FUSED_VIT_DOTS)
template <class Engine>
const Kernels* with_vnni(const char* name, Precision precision) {
  if (precision == Precision::kInt8) return kernels<Int8Engine<Engine>>(name);
  return sixteen_bits<Engine>(name, precision);
}

Offers offer(Precision precision) {
#if FUSED_VIT_LANES == 8
  return {has_avx_vnni() ? with_vnni<Vnni16Engine>("avx2-vnni", precision) : nullptr};
#else
  if (!has_avx512_vnni()) return {};
  const Kernels* plain = with_vnni<Vnni16Engine>("avx512-vnni", precision);
  const Kernels* paired = with_vnni<PairedVnni16Engine>("avx512-vnni-paired", precision);
  return integer_pairing_pays() ? Offers{paired, plain} : Offers{plain, paired};
#endif
}
#else
template <class Engine>
const Kernels* with_rounding(const char* name, Precision precision) {
  const auto rounding = [&](Precision to) {
    Engine engine;
    engine.precision = to;
    return EngineKernels<Engine>(name, engine);
  };
  static const EngineKernels<Engine> kinds[] = {
      rounding(Precision::kFp32), rounding(Precision::kBf16x3), rounding(Precision::kBf16),
      rounding(Precision::kFp16)};
  return &kinds[static_cast<int>(precision) - static_cast<int>(Precision::kFp32)];
}

Offers offer(Precision precision) {
  constexpr const char *kName = FUSED_VIT_TIER_NAME, *kInt16Name = FUSED_VIT_TIER_NAME "-int16";
  // Byte products without VNNI saturate, so 8-bit activations would gain nothing.
  if (precision == Precision::kInt8) precision = Precision::kWeightOnlyInt8;
  const Kernels* int16 = sixteen_bits<Int16Engine>(kInt16Name, precision);
  if (precision == Precision::kWeightOnlyInt8) return {int16};
#if defined(__SSE2__)
  if (precision == Precision::kWeightOnlyInt4) return {int16};
#else  // where 16-bit products are no faster than floats
  if (precision == Precision::kWeightOnlyInt4) return {kernels<WeightOnly<FmaEngine, 4>>(kName)};
  int16 = nullptr;
#endif
  const Kernels* plain = with_rounding<FmaEngine>(kName, precision);
#if FUSED_VIT_LANES >= 8
  const Kernels* paired = with_rounding<PairedEngine>(FUSED_VIT_TIER_NAME "-paired", precision);
  return pairing_pays(kLanes) ? Offers{int16, paired, plain} : Offers{int16, plain, paired};
#else
  return {int16, plain};
#endif
}
#endif

}  // namespace fused_vit::cpu::FUSED_VIT_TIER
