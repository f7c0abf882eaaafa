// What this processor can run.
#pragma once

#include <cstddef>

namespace fused_vit::cpu {

enum class Isa { kPortable, kAvx2, kAvx512, kAmx };

// The best tier that the processor and the operating system allow, up to `cap`.
Isa detect_isa(Isa cap);

// Whether vector additions run beside two FMAs a cycle, on pipes of their own.
bool has_spare_adders();

size_t l2_cache_bytes();

}  // namespace fused_vit::cpu
