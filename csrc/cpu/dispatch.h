// Picks the kernels for a precision on this processor.
#pragma once

#include <string>
#include <vector>

#include "cpu/kernels.h"
#include "cpu/processor.h"
#include "quant/precision.h"

namespace fused_vit::cpu {

const char* name_of(Isa isa);

// The best instruction set that was built, runs here and is within FUSED_VIT_ISA.
Isa best_isa();

struct Choice {
  Precision precision;  // never kAuto
  const char* name;
  EngineKind engine;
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

// For LinearRole::kPatchEmbedding.
const Kernels& embedding_kernels(const Choice& choice);

// For a head: float32, and not paired, since nothing evens out the sizes of its channels.
const Kernels& head_kernels();

// One thread's GFLOP/s on operands in its cache.
double measure_ceiling(const Choice& choice);

}  // namespace fused_vit::cpu
