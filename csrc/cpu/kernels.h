// The line between the device, compiled once, and the kernels, compiled per instruction set. Only
// plain data crosses it: the linker keeps one copy of each inline function, and it must not be one
// with instructions that this processor lacks.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cpu/gemm_plan.h"
#include "model/device.h"

namespace fused_vit::cpu {

// `count` rows, taken from each image's `stride` rows.
struct RowSource {
  const float* data;  // [images, stride, width]
  int images, count, stride, width;
};

// Activations as the left operand of a product, in the kernels' own layout.
struct Operand {
  void* data;
  int rows, depth;
};

struct PackedWeights {
  void* data;
  int inputs, outputs;
};

// Where packing reads from. Rows and columns beyond the matrix read as zero.
struct LinearReader {
  void (*read)(const void* context, int input, int first, int count, float* out);
  const void* context;
  const float* scale;
  const float* bias;
  int inputs, outputs;
  const int8_t* codes;  // for quantised kernels, in the place of read(): see Quantized
  const uint32_t* code_scales;
};

// out[:, first:last] = product (+ residual). A few neighbouring columns may be written as well.
struct RowTarget {
  float* data;            // [rows, outputs]
  const float* residual;  // null, or like `data`, and may be it
  int64_t stride;
  int first, last;
};

struct AttentionInput {
  const float* q;  // [images * queries, q_stride], as [head][channel]
  const float* k;  // [images * keys, kv_stride]
  const float* v;
  int64_t q_stride, kv_stride;
  int images, queries, keys, heads, head_size;
  float scale;
  const float* score_bias;  // null, or [heads, keys, keys]
};

class Kernels {
 public:
  // The number format, where it can stand in for the precision that was asked for. Otherwise null.
  virtual const char* own_format() const = 0;

  virtual size_t operand_bytes(int rows, int depth) const = 0;
  virtual size_t packed_bytes(int inputs, int outputs) const = 0;
  // `packed` starts as zeros.
  virtual void pack(const LinearReader& linear, void* packed, int threads) const = 0;

  virtual void layer_norm(const RowSource& in, const NormView& norm, const Operand& out,
                          int threads) const = 0;
  virtual void layer_norm(const RowSource& in, const NormView& norm, float* out,
                          int threads) const = 0;
  // `out` has one row for each image.
  virtual void mean(const RowSource& in, float* out, int threads) const = 0;

  virtual EngineShape shape() const = 0;
  virtual void gemm(const Operand& in, const PackedWeights& linear, const RowTarget& out,
                    int threads) const = 0;
  virtual void gemm(const Operand& in, const PackedWeights& linear, Activation activation,
                    const Operand& out, int threads) const = 0;

  // Attention writes each head at a multiple of head_stride, followed by zeros.
  virtual int head_stride(int head_size) const = 0;
  virtual size_t attention_scratch_bytes(int keys, int head_size, int threads) const = 0;
  virtual void attention(const AttentionInput& in, const Operand& out, void* scratch,
                         int threads) const = 0;

  // Runs the inner loop on operands in the L1 cache, and returns the FLOP that it stands for.
  // Only for the body of a job, which has a thread_scratch.
  virtual double multiply_in_cache() const = 0;

 protected:
  ~Kernels() = default;
};

// The ways to multiply. Each instruction set has some of them, for some precisions.
enum class EngineKind { kFloat, kPairedFloat, kInt16, kVnni, kPairedVnni, kAmx };

// instruction_set.cc defines one for each instruction set. It gives null for what that lacks.
using FindKernels = const Kernels*(EngineKind engine, Precision precision);

}  // namespace fused_vit::cpu
