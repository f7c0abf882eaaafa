// What this processor can run.
#pragma once

#include <cstddef>

namespace fused_vit::cpu {

enum class Isa { kPortable, kAvx2, kAvx512, kAmx };

// The best instruction set that the processor and the operating system allow, up to `cap`.
Isa detect_isa(Isa cap);

bool has_avx_vnni();
bool has_avx512_vnni();
bool has_avx512_bf16();

// Whether the paired engine beats plain FMAs on vectors of this many floats.
bool pairing_pays(int lanes);
bool integer_pairing_pays();

size_t l2_cache_bytes();

}  // namespace fused_vit::cpu
