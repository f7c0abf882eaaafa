#include "cpu/processor.h"

#include <unistd.h>

#include <algorithm>

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#endif

namespace fused_vit::cpu {

#if defined(__x86_64__)
namespace {

bool can_use_amx() {
  unsigned eax, ebx, ecx, edx;
  constexpr unsigned kAmxBf16 = 1u << 22, kAmxTile = 1u << 24, kAmxInt8 = 1u << 25;
  constexpr unsigned kAmx = kAmxBf16 | kAmxTile | kAmxInt8;
  if (!__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) || (edx & kAmx) != kAmx) return false;
  if (!has_avx512_bf16()) return false;
  // Linux faults on tile instructions until the process has asked for their state.
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

}  // namespace

// __builtin_cpu_supports also checks that the operating system saves the registers.
Isa detect_isa(Isa cap) {
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (cap < Isa::kAvx2 || !avx2) return Isa::kPortable;
  if (cap < Isa::kAvx512 || !avx512) return Isa::kAvx2;
  return cap < Isa::kAmx || !can_use_amx() ? Isa::kAvx512 : Isa::kAmx;
}

bool has_avx_vnni() {
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax >> 4 & 1;
}

bool has_avx512_vnni() {
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && ecx >> 11 & 1;
}

bool has_avx512_bf16() {
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax >> 5 & 1;
}

// It needs adders on pipes of their own: Zen 3 (family 19h) and later. The 512-bit loop also needs
// three loads for every two FMAs, which Zen 4 has time for, as it runs such vectors in two halves.
bool pairing_pays(int lanes) {
  unsigned eax, ebx, ecx, edx;
  if (!__builtin_cpu_is("amd") || !__get_cpuid(1, &eax, &ebx, &ecx, &edx)) return false;
  const unsigned family = (eax >> 8 & 0xf) + (eax >> 20 & 0xff);
  return lanes == 16 ? family == 0x19 : family >= 0x19;
}

// Its broadcasts go to registers, as those of the 256-bit loop do.
bool integer_pairing_pays() { return pairing_pays(8); }
#else
Isa detect_isa(Isa) { return Isa::kPortable; }
bool has_avx_vnni() { return false; }
bool has_avx512_vnni() { return false; }
bool has_avx512_bf16() { return false; }
bool pairing_pays(int) { return false; }
bool integer_pairing_pays() { return false; }
#endif

size_t l2_cache_bytes() {
  static const size_t bytes = std::max(sysconf(_SC_LEVEL2_CACHE_SIZE), 256L << 10);  // 0 if unknown
  return bytes;
}

}  // namespace fused_vit::cpu
