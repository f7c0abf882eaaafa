// Picks the kernels for a precision on this processor.
#pragma once

#include <string>
#include <vector>

#include "core/precision.h"
#include "cpu/kernels.h"
#include "cpu/processor.h"

namespace fused_vit::cpu {

const char* name_of(Isa isa);

// The best tier that was built, runs here and is within FUSED_VIT_ISA.
Isa best_isa();

struct Choice {
  Precision precision;  // never kAuto
  const Kernels* kernels;

  // The number format that really runs.
  const char* format() const {
    return kernels->own_format() ? kernels->own_format() : name_of(precision);
  }
};

// The first `most` that run here and pass their self-check, best first.
std::vector<Choice> rank_kernels(Precision precision, fv_dtype weights, size_t most);

// The best, or the one that is named.
Choice choose_kernels(Precision precision, fv_dtype weights, const std::string& name);

// For the patch embedding, which stays unquantised.
const Kernels& embedding_kernels(const Choice& choice);

double measure_ceiling(const Choice& choice);

}  // namespace fused_vit::cpu
