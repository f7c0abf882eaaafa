// Picks the kernels for a precision on this processor.
#pragma once

#include <string>

#include "core/precision.h"
#include "cpu/processor.h"
#include "cpu/kernels.h"

namespace fused_vit::cpu {

const char* name_of(Isa isa);

// The best tier that was built, runs here and is within FUSED_VIT_ISA.
Isa best_isa();

struct Choice {
  Precision precision;  // never kAuto
  const Kernels* kernels;
};

// `isa_cap` is empty, or the name of a tier.
Choice choose_kernels(Precision precision, fv_dtype weights, const std::string& isa_cap);

double measure_ceiling(const Choice& choice);

}  // namespace fused_vit::cpu
