#include "cpu/tiers.h"

#include <pthread.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>

#include "core/self_check.h"
#include "cpu/backend.h"
#include "cpu/thread_pool.h"

namespace fused_vit::cpu {

// tier.cc, once for each instruction set. Those that this compiler or machine lacks are null.
namespace portable {
Offers offer(Precision precision);
}
namespace avx2 {
__attribute__((weak)) Offers offer(Precision precision);
}
namespace avx2_dots {
__attribute__((weak)) Offers offer(Precision precision);
}
namespace avx512 {
__attribute__((weak)) Offers offer(Precision precision);
}
namespace avx512_dots {
__attribute__((weak)) Offers offer(Precision precision);
}
namespace amx {
__attribute__((weak)) Offers offer(Precision precision);
}

namespace {

constexpr const char* kIsaNames[] = {"portable", "avx2", "avx512", "amx"};

const struct {
  Isa isa;
  Offers (*offer)(Precision);
} kTiers[] = {{Isa::kAmx, amx::offer},       {Isa::kAvx512, avx512_dots::offer},
              {Isa::kAvx512, avx512::offer}, {Isa::kAvx2, avx2_dots::offer},
              {Isa::kAvx2, avx2::offer},     {Isa::kPortable, portable::offer}};

std::vector<Choice> offers(Precision precision) {
  std::vector<Choice> choices;
  for (const auto& tier : kTiers) {
    if (!tier.offer || tier.isa > best_isa()) continue;
    for (const Kernels* kernels : tier.offer(precision).kernels) {
      if (kernels) choices.push_back({precision, kernels});
    }
  }
  return choices;
}

std::vector<float> self_check_result(const Choice& choice) {
  return self_check::run_on_host(*self_check::build(make_backend(choice), choice.precision));
}

// Recursive, since quantised kernels need those of the patch embedding. A forked child starts anew.
struct Verdicts {
  std::recursive_mutex mutex;
  std::map<const Kernels*, bool> of_kernels;
};
Verdicts* verdicts = [] {
  pthread_atfork(nullptr, nullptr, [] { verdicts = new Verdicts; });
  return new Verdicts;
}();

// Whether these kernels agree with the portable ones, which have no instruction of their own.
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
                 choice.kernels->name(), choice.format(), *error);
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
    return std::find_if(std::begin(kTiers), std::end(kTiers),
                        [&](const auto& tier) { return tier.offer && tier.isa <= detected; })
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
    if ((name.empty() || name == choice.kernels->name()) && passes_self_check(choice))
      return choice;
  }
  refuse("The kernel '", name, "' can't run ", name_of(precision), " here.");
}

const Kernels& embedding_kernels(const Choice& choice) {
  if (weight_bits(choice.precision) == 0) return *choice.kernels;
  return *choose_kernels(Precision::kBf16, FV_FLOAT32, "").kernels;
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
