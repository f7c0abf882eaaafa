#include "cpu/dispatch.h"

#include <pthread.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>

#include "base/thread_pool.h"
#include "cpu/device.h"
#include "model/self_check.h"

namespace fused_vit::cpu {

// Weak, so that those which this compiler or architecture can't build are null.
// clang-format off
namespace portable { FindKernels find_kernels; }
namespace avx2 { __attribute__((weak)) FindKernels find_kernels; }
namespace avx2_dots { __attribute__((weak)) FindKernels find_kernels; }
namespace avx512 { __attribute__((weak)) FindKernels find_kernels; }
namespace avx512_dots { __attribute__((weak)) FindKernels find_kernels; }
namespace amx { __attribute__((weak)) FindKernels find_kernels; }
// clang-format on

namespace {

constexpr const char* kIsaNames[] = {"portable", "avx2", "avx512", "amx"};

struct KernelRow {
  const char* name;
  Isa isa;
  FindKernels* find;
  EngineKind engine;
  bool (*also_needs)() = nullptr;    // a feature that not every processor with `isa` has
  bool (*pairing_pays)() = nullptr;  // for a paired engine; if not, the next row goes first
};

bool pays_on_16_lanes() { return pairing_pays(16); }
bool pays_on_8_lanes() { return pairing_pays(8); }

// Best first. A precision runs on the first row that the processor has and that serves it.
// clang-format off
const KernelRow kKernelTable[] = {
  {"amx",                Isa::kAmx,      amx::find_kernels,         EngineKind::kAmx},
  {"avx512-vnni-paired", Isa::kAvx512,   avx512_dots::find_kernels, EngineKind::kPairedVnni,  has_avx512_vnni, integer_pairing_pays},
  {"avx512-vnni",        Isa::kAvx512,   avx512_dots::find_kernels, EngineKind::kVnni,        has_avx512_vnni},
  {"avx512-int16",       Isa::kAvx512,   avx512::find_kernels,      EngineKind::kInt16},
  {"avx512-paired",      Isa::kAvx512,   avx512::find_kernels,      EngineKind::kPairedFloat, nullptr, pays_on_16_lanes},
  {"avx512",             Isa::kAvx512,   avx512::find_kernels,      EngineKind::kFloat},
  {"avx2-vnni",          Isa::kAvx2,     avx2_dots::find_kernels,   EngineKind::kVnni,        has_avx_vnni},
  {"avx2-int16",         Isa::kAvx2,     avx2::find_kernels,        EngineKind::kInt16},
  {"avx2-paired",        Isa::kAvx2,     avx2::find_kernels,        EngineKind::kPairedFloat, nullptr, pays_on_8_lanes},
  {"avx2",               Isa::kAvx2,     avx2::find_kernels,        EngineKind::kFloat},
  {"portable-int16",     Isa::kPortable, portable::find_kernels,    EngineKind::kInt16},
  {"portable",           Isa::kPortable, portable::find_kernels,    EngineKind::kFloat},
};
// clang-format on

// All that can run a precision here, best first.
std::vector<Choice> offers(Precision precision) {
  std::vector<Choice> choices;
  bool goes_before_last = false;
  for (const KernelRow& row : kKernelTable) {
    if (!row.find || row.isa > best_isa() || (row.also_needs && !row.also_needs())) continue;
    const Kernels* kernels = row.find(row.engine, precision);
    if (!kernels) continue;
    choices.insert(choices.end() - goes_before_last, {precision, row.name, row.engine, kernels});
    goes_before_last = row.pairing_pays && !row.pairing_pays();
  }
  return choices;
}

std::vector<float> self_check_result(const Choice& choice) {
  return self_check::run_on_host(*make_model(choice, self_check::source(choice.precision)));
}

// Recursive, since some kernels need those of the patch embedding. A forked child starts anew.
struct Verdicts {
  std::recursive_mutex mutex;
  std::map<const Kernels*, bool> of_kernels;
};
Verdicts* verdicts = [] {
  pthread_atfork(nullptr, nullptr, [] { verdicts = new Verdicts; });
  return new Verdicts;
}();

// Whether these kernels agree with the portable ones, which need no special instructions.
bool passes_self_check(const Choice& choice) {
  const Choice portable = offers(choice.precision).back();
  if (choice.kernels == portable.kernels) return true;
  std::lock_guard<std::recursive_mutex> lock(verdicts->mutex);
  if (const auto known = verdicts->of_kernels.find(choice.kernels);
      known != verdicts->of_kernels.end()) {
    return known->second;
  }
  const auto error = self_check::mismatch(self_check_result(choice), self_check_result(portable),
                                          choice.precision);
  if (error) {
    std::fprintf(stderr,
                 "paddle_fused_vit: the %s kernels failed their self-check in %s, by %.2g. Slower "
                 "ones run in their place. Please report this.\n",
                 choice.name, choice.format(), *error);
  }
  return verdicts->of_kernels[choice.kernels] = !error;
}

// Best first, and not yet checked.
std::vector<Choice> candidates(Precision precision, fv_dtype weights) {
  if (precision != Precision::kAuto) return offers(precision);
  // A bfloat16 model runs in 16 bits only where the processor has that type.
  if (weights == FV_BFLOAT16 && best_isa() >= Isa::kAvx512 && has_avx512_bf16())
    return offers(Precision::kBf16);
  std::vector<Choice> choices = offers(Precision::kFp32);
  if (best_isa() == Isa::kAmx) choices.insert(choices.begin(), offers(Precision::kBf16x3)[0]);
  return choices;
}

}  // namespace

const char* name_of(Isa isa) { return kIsaNames[static_cast<int>(isa)]; }

Isa best_isa() {
  static const Isa best = [] {
    const char* cap = std::getenv("FUSED_VIT_ISA");
    const Isa detected =
        detect_isa(cap && *cap ? parse_enum<Isa>("FUSED_VIT_ISA", cap, kIsaNames) : Isa::kAmx);
    return std::find_if(std::begin(kKernelTable), std::end(kKernelTable),
                        [&](const KernelRow& row) { return row.find && row.isa <= detected; })
        ->isa;
  }();
  return best;
}

std::vector<Choice> rank_kernels(Precision precision, fv_dtype weights, size_t most) {
  std::vector<Choice> choices;
  for (const Choice& choice : candidates(precision, weights)) {
    if (choices.size() < most && passes_self_check(choice)) choices.push_back(choice);
  }
  return choices;
}

Choice choose_kernels(Precision precision, fv_dtype weights, const std::string& name) {
  for (const Choice& choice : candidates(precision, weights)) {
    if ((name.empty() || name == choice.name) && passes_self_check(choice)) return choice;
  }
  refuse("The kernel '", name, "' can't run ", name_of(precision), " here.");
}

const Kernels& embedding_kernels(const Choice& choice) {
  if (choice.precision == Precision::kBf16x3) return head_kernels();
  if (weight_bits(choice.precision) == 0) return *choice.kernels;
  return *choose_kernels(Precision::kBf16, FV_FLOAT32, "").kernels;
}

const Kernels& head_kernels() {
  for (const Choice& choice : offers(Precision::kFp32)) {
    if (choice.engine == EngineKind::kFloat && passes_self_check(choice)) return *choice.kernels;
  }
  throw std::logic_error("The portable kernels are missing.");
}

double measure_ceiling(const Choice& choice) {
  using Clock = std::chrono::steady_clock;
  const auto start = Clock::now();
  double flops = 0;
  std::chrono::duration<double> elapsed;
  do {
    parallel_for(1, 1, [&](int, int) { flops += choice.kernels->multiply_in_cache(); });
    elapsed = Clock::now() - start;
  } while (elapsed < std::chrono::milliseconds(20));
  return flops / elapsed.count() / 1e9;
}

}  // namespace fused_vit::cpu
