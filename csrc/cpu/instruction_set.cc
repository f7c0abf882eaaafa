// The engines of one instruction set. It is compiled once for each, with FUSED_VIT_ISA as its
// namespace; dispatch.cc chooses among them.
#include "cpu/engine_kernels.h"

#if defined(FUSED_VIT_TILES)
#include "cpu/engines/amx.h"
#elif defined(FUSED_VIT_DOTS)
#include "cpu/engines/int8.h"
#include "cpu/engines/vnni16.h"
#else
#include "cpu/engines/int16.h"
#if FUSED_VIT_LANES >= 8
#include "cpu/engines/paired.h"
#endif
#endif

namespace fused_vit::cpu::FUSED_VIT_ISA {
namespace {

template <class Engine>
const Kernels* kernels() {
  static const EngineKernels<Engine> instance({});
  return &instance;
}

// An engine of 16 bits serves bf16, and the weight-only precisions by widening.
template <class Engine>
const Kernels* sixteen_bits(Precision precision) {
  if (precision == Precision::kBf16) return kernels<Engine>();
  if (precision == Precision::kWeightOnlyInt8) return kernels<WeightOnly<Engine, 8>>();
  return precision == Precision::kWeightOnlyInt4 ? kernels<WeightOnly<Engine, 4>>() : nullptr;
}

// A float engine serves every unquantised precision, by rounding its operands to that.
template <class Engine>
const Kernels* floats(Precision precision) {
  const auto rounding = [](Precision to) {
    Engine engine;
    engine.precision = to;
    return EngineKernels<Engine>(engine);
  };
  static const EngineKernels<Engine> kinds[] = {
      rounding(Precision::kFp32), rounding(Precision::kBf16x3), rounding(Precision::kBf16),
      rounding(Precision::kFp16)};
  if (weight_bits(precision) != 0) return nullptr;
  return &kinds[static_cast<int>(precision) - static_cast<int>(Precision::kFp32)];
}

}  // namespace

#if defined(FUSED_VIT_TILES)

const Kernels* find_kernels(EngineKind, Precision precision) {
  if (precision == Precision::kBf16x3) return kernels<AmxEngine<2>>();
  if (precision == Precision::kInt8) return kernels<AmxInt8Engine>();
  return sixteen_bits<AmxEngine<1>>(precision);
}

#elif defined(FUSED_VIT_DOTS)

// In int8, the 16-bit engine runs attention.
template <class Engine>
const Kernels* with_vnni(Precision precision) {
  return precision == Precision::kInt8 ? kernels<Int8Engine<Engine>>()
                                       : sixteen_bits<Engine>(precision);
}

const Kernels* find_kernels(EngineKind engine, Precision precision) {
#if FUSED_VIT_LANES == 16
  if (engine == EngineKind::kPairedVnni) return with_vnni<PairedVnni16Engine>(precision);
#endif
  return engine == EngineKind::kVnni ? with_vnni<Vnni16Engine>(precision) : nullptr;
}

#else

const Kernels* find_kernels(EngineKind engine, Precision precision) {
  // Byte products without VNNI saturate, so 8-bit activations would gain nothing.
  if (precision == Precision::kInt8) precision = Precision::kWeightOnlyInt8;
#if !defined(__SSE2__)  // 16-bit products are no faster than floats, so only 8-bit codes use them
  if (engine == EngineKind::kInt16 && precision != Precision::kWeightOnlyInt8) return nullptr;
  if (precision == Precision::kWeightOnlyInt4) return kernels<WeightOnly<FmaEngine, 4>>();
#endif
#if FUSED_VIT_LANES >= 8
  if (engine == EngineKind::kPairedFloat) return floats<PairedEngine>(precision);
#endif
  if (engine == EngineKind::kInt16) return sixteen_bits<Int16Engine>(precision);
  return engine == EngineKind::kFloat ? floats<FmaEngine>(precision) : nullptr;
}

#endif

}  // namespace fused_vit::cpu::FUSED_VIT_ISA
