// The primitives of model/device.h on the CPU: which kernels run, and on which buffers.
#pragma once

#include "base/arena.h"
#include "cpu/packed_linear.h"

namespace fused_vit::cpu {

struct CpuTypes {
  using Linear = PackedLinear;
  using Operand = cpu::Operand;
  struct PendingAdd {};  // a product's epilogue adds the residual itself

  struct Qkv {
    float* rows;     // [images * keys][q | k | v]
    float* queries;  // the same, unless some tokens are no queries: then only those that are
    int64_t stride;
    int images, keys;
    void* spent_operand;  // of the projection into qkv; still in the cache, so attention reuses it
  };
};

// For one layer, on some images. Without `scratch` it only counts the bytes that it would take.
class CpuPrimitives final : public Primitives<CpuTypes> {
 public:
  using Stream = fused_vit::Stream<CpuTypes>;

  CpuPrimitives(const Kernels& kernels, void* scratch, int threads)
      : kernels_(kernels), arena_(scratch), threads_(threads) {}

  size_t scratch_bytes() const { return arena_.used(); }

  Operand gather_patches(const Patches& patches, const Linear& reader, Stream& out) override;
  Operand normalize(Stream& in, const NormView& norm, const Linear& reader) override;
  void normalize(Stream& in, TokenRange keep, const NormView& norm, Stream& out) override;
  Operand multiply(const Operand& in, const Linear& linear, Activation activation,
                   const Linear& reader) override;
  void multiply_add(const Operand& in, const Linear& linear, const Stream* residual,
                    Stream& out) override;
  Qkv project_qkv(Stream& in, const NormView& norm, const Linear& qkv,
                  const AttentionOptions& options) override;
  Operand attend(const Qkv& qkv, const AttentionOptions& options, const Linear& reader) override;
  void mean(Stream& in, TokenRange keep, Stream& out) override;
  void map_rows(Stream& in, const RowFunction& function, const Stream& other, Stream& out) override;

 private:
  Operand take_operand(const Kernels& kernels, int rows, int depth);

  const Kernels& kernels_;  // for what involves no linear layer; those bring their own
  Arena arena_;
  int threads_;
};

}  // namespace fused_vit::cpu
