#include "cpu/tiers.h"

#include <algorithm>
#include <chrono>
#include <cstdlib>

namespace fused_vit::cpu {

// tier.cc, once for each instruction set. Those that this compiler or machine lacks are null.
namespace portable { const Kernels* choose(Precision precision); }
namespace avx2 { __attribute__((weak)) const Kernels* choose(Precision precision); }
namespace avx512 { __attribute__((weak)) const Kernels* choose(Precision precision); }
namespace amx { __attribute__((weak)) const Kernels* choose(Precision precision); }

namespace {

constexpr const char* kIsaNames[] = {"portable", "avx2", "avx512", "amx"};
const decltype(&portable::choose) kTiers[] = {portable::choose, avx2::choose, avx512::choose,
                                              amx::choose};

Isa parse_cap(const char* what, const std::string& name) {
  return name.empty() ? Isa::kAmx : parse_enum<Isa>(what, name, kIsaNames);
}

}  // namespace

const char* name_of(Isa isa) { return kIsaNames[static_cast<int>(isa)]; }

Isa best_isa() {
  static const Isa best = [] {
    const char* cap = std::getenv("FUSED_VIT_ISA");
    int tier = static_cast<int>(detect_isa(parse_cap("FUSED_VIT_ISA", cap ? cap : "")));
    while (kTiers[tier] == nullptr) --tier;
    return static_cast<Isa>(tier);
  }();
  return best;
}

Choice choose_kernels(Precision precision, fv_dtype weights, const std::string& isa_cap) {
  const Isa isa = std::min(best_isa(), parse_cap("isa", isa_cap));
  if (precision == Precision::kAuto) {
    precision = weights == FV_BFLOAT16 ? Precision::kBf16 : Precision::kBf16x3;
    if (isa != Isa::kAmx) precision = Precision::kFp32;
  }
  // A tier without instructions for a precision leaves it to the one below.
  for (int tier = static_cast<int>(isa);; --tier) {
    if (const Kernels* kernels = kTiers[tier](precision)) return {precision, kernels};
  }
}

double measure_ceiling(const Choice& choice) {
  using Clock = std::chrono::steady_clock;
  const auto start = Clock::now();
  double flops = 0;
  std::chrono::duration<double> elapsed;
  do {
    flops += choice.kernels->multiply_in_cache();
    elapsed = Clock::now() - start;
  } while (elapsed < std::chrono::milliseconds(20));
  return flops / elapsed.count() / 1e9;
}

}  // namespace fused_vit::cpu
