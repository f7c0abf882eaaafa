// The primitives of model/device.h on a GPU: which kernels run, and on which buffers.
//
// A layer ends with a product that is added to the stream, in one of three ways:
//   the product adds it    in place, if there is no padding column and DeviceLinear::can_add
//   it stays pending       otherwise in place: the sums wait at the start of the scratch, and the
//                          next layer's norm adds them on its way
//   one more kernel        if the result goes elsewhere, or more than the next layer reads it
#pragma once

#include "base/arena.h"
#include "cuda/linear.h"
#include "model/device.h"

namespace fused_vit::cuda {

struct GpuTypes {
  using Linear = DeviceLinear;
  using Operand = cuda::Operand;
  using PendingAdd = Product;

  struct Qkv {
    Matrix values;
    int images, keys;
    // Of the projection into qkv. Attention reuses it: its padding is still zero, and it is likely
    // still in L2.
    Matrix spent_operand;
  };
};

// For one layer. Without scratch it only counts the bytes that it would take.
class GpuPrimitives final : public Primitives<GpuTypes> {
 public:
  using Stream = fused_vit::Stream<GpuTypes>;

  GpuPrimitives(const Context& context, const LayerArguments<GpuTypes>& arguments,
                const Resources& resources);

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
  // What a pending add needs of a layer's last product, which must outlive the layer.
  struct LastProduct {
    LastProduct(void* scratch, const Stream& result);

    void* sums;
    float* row_scales;
    size_t bytes;
  };

  Matrix take(Matrix layout, int rows);
  Queue queue_for(const Linear& linear);
  void launch_rows(RowJob job) const;
  void write_operand(RowJob job, const Linear& reader, const Operand& operand) const;
  void rotate(const Product& values, int width, const Linear& reader, const Operand& operand) const;
  void finish_pending(Stream& stream) const;

  const Context& context_;
  Arena arena_;
  LastProduct last_;
  void* library_workspace_;
  cudaStream_t stream_;
};

}  // namespace fused_vit::cuda
