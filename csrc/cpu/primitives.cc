#include "cpu/primitives.h"

#include <algorithm>

#include "base/tensor.h"
#include "base/thread_pool.h"

namespace fused_vit::cpu {
namespace {

RowSource rows_of(const Stream<CpuTypes>& stream, TokenRange tokens) {
  return {stream.values + int64_t{tokens.first} * stream.dim, stream.images, tokens.count,
          stream.tokens, stream.dim};
}

// One patch's pixels, as [channel][y][x].
void read_patch(const Patches& patches, int64_t image, int64_t patch, float* out) {
  const int64_t channels = patches.images.shape[1];
  const int64_t height = patches.images.shape[2], width = patches.images.shape[3];
  const int64_t size = patches.size, across = width / size;
  const int64_t corner = patch / across * size * width + patch % across * size;
  for (int channel = 0; channel < channels; ++channel) {
    const int64_t plane = (image * channels + channel) * height * width;
    for (int y = 0; y < size; ++y, out += size)
      read_floats(patches.images, plane + corner + y * width, size, out);
  }
}

}  // namespace

Operand CpuPrimitives::take_operand(const Kernels& kernels, int rows, int depth) {
  return {arena_.take(kernels.operand_bytes(rows, depth)), rows, depth};
}

Operand CpuPrimitives::gather_patches(const Patches& patches, const Linear& reader, Stream& out) {
  const int depth = reader.inputs(), dim = out.dim;
  float* const pixels = arena_.take<float>(size_t{1} * out.rows() * depth);
  const Operand operand = take_operand(reader.kernels(), out.rows(), depth);
  if (arena_.only_counts()) return operand;

  parallel_for(threads_, out.rows(), [&](int64_t row, int) {
    const int64_t token = row % out.tokens;
    float* start = out.storage + row * dim;
    if (patches.positions.rank != 0) {
      read_floats(patches.positions, token * dim, dim, start);
    } else {
      std::fill_n(start, dim, 0.0f);
    }
    if (token < patches.prefix_tokens) {
      for (int i = 0; i < dim; ++i) start[i] += patches.prefix[token * dim + i];
      std::fill_n(pixels + row * depth, depth, 0.0f);
    } else {
      read_patch(patches, row / out.tokens, token - patches.prefix_tokens, pixels + row * depth);
    }
  });
  reader.kernels().layer_norm({pixels, out.images, out.tokens, out.tokens, depth}, NormView{},
                              operand, threads_);
  return operand;
}

Operand CpuPrimitives::normalize(Stream& in, const NormView& norm, const Linear& reader) {
  const Operand operand = take_operand(reader.kernels(), in.rows(), reader.inputs());
  if (!arena_.only_counts())
    reader.kernels().layer_norm(rows_of(in, in.all_tokens()), norm, operand, threads_);
  return operand;
}

void CpuPrimitives::normalize(Stream& in, TokenRange keep, const NormView& norm, Stream& out) {
  if (!arena_.only_counts()) kernels_.layer_norm(rows_of(in, keep), norm, out.storage, threads_);
}

Operand CpuPrimitives::multiply(const Operand& in, const Linear& linear, Activation activation,
                                const Linear& reader) {
  const Operand out = take_operand(reader.kernels(), in.rows, reader.inputs());
  if (!arena_.only_counts()) linear.kernels().gemm(in, linear.view(), activation, out, threads_);
  return out;
}

void CpuPrimitives::multiply_add(const Operand& in, const Linear& linear, const Stream* residual,
                                 Stream& out) {
  if (arena_.only_counts()) return;
  RowTarget target{};
  target.data = out.storage;
  target.residual = residual ? residual->values : nullptr;
  target.stride = target.last = out.dim;
  linear.kernels().gemm(in, linear.view(), target, threads_);
}

CpuTypes::Qkv CpuPrimitives::project_qkv(Stream& in, const NormView& norm, const Linear& linear,
                                         const AttentionOptions& options) {
  const Kernels& kernels = linear.kernels();
  const int dim = in.dim, attended_width = options.heads * kernels.head_stride(options.head_size);
  const bool all_are_queries = options.queries == in.tokens;
  Qkv qkv{};
  qkv.images = in.images;
  qkv.keys = in.tokens;
  // An odd number of cache lines, so that a column of the matrix spreads over all cache sets.
  qkv.stride = (ceil_div(3 * dim, 16) | 1) * 16;
  qkv.spent_operand = take_operand(kernels, in.rows(), attended_width).data;
  qkv.rows = arena_.take<float>(in.rows() * qkv.stride);
  qkv.queries =
      all_are_queries ? qkv.rows : arena_.take<float>(qkv.stride * in.images * options.queries);
  if (arena_.only_counts()) return qkv;

  const auto project = [&](int tokens, int first_column, int last_column, float* out) {
    const Operand normed{qkv.spent_operand, in.images * tokens, dim};
    kernels.layer_norm(rows_of(in, {0, tokens}), norm, normed, threads_);
    kernels.gemm(normed, linear.view(), {out, nullptr, qkv.stride, first_column, last_column},
                 threads_);
  };
  project(in.tokens, all_are_queries ? 0 : dim, 3 * dim, qkv.rows);
  if (!all_are_queries) project(options.queries, 0, dim, qkv.queries);
  return qkv;
}

Operand CpuPrimitives::attend(const Qkv& qkv, const AttentionOptions& options,
                              const Linear& reader) {
  const Kernels& kernels = reader.kernels();
  const Operand out{qkv.spent_operand, qkv.images * options.queries, reader.inputs()};
  void* packed_heads =
      arena_.take(kernels.attention_scratch_bytes(qkv.keys, options.head_size, threads_));
  if (arena_.only_counts()) return out;

  const int dim = options.heads * options.head_size;
  AttentionInput in{};
  in.q = qkv.queries;
  in.k = qkv.rows + dim;
  in.v = qkv.rows + 2 * dim;
  in.q_stride = in.kv_stride = qkv.stride;
  in.images = qkv.images;
  in.queries = options.queries;
  in.keys = qkv.keys;
  in.heads = options.heads;
  in.head_size = options.head_size;
  in.scale = options.scale;
  in.score_bias = options.score_bias;
  kernels.attention(in, out, packed_heads, threads_);
  return out;
}

void CpuPrimitives::mean(Stream& in, TokenRange keep, Stream& out) {
  if (!arena_.only_counts()) kernels_.mean(rows_of(in, keep), out.storage, threads_);
}

void CpuPrimitives::map_rows(Stream& in, const RowFunction& function, const Stream& other,
                             Stream& out) {
  if (arena_.only_counts()) return;
  parallel_for(threads_, in.rows(), [&](int64_t row, int) {
    const int64_t start = row * in.dim;
    const float* values = in.values + start;
    double squares = 0;
    for (int i = 0; i < in.dim; ++i) squares += values[i] * values[i];
    for (int i = 0; i < in.dim; ++i)
      out.storage[start + i] = function(values, other.values + start, i, squares);
  });
}

}  // namespace fused_vit::cpu
