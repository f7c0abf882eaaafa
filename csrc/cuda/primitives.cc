#include "cuda/primitives.h"

#include <utility>

#include "cuda/hopper/hopper.h"

namespace fused_vit::cuda {
namespace {

Type type_of(const fv_tensor& tensor) { return static_cast<Type>(tensor.dtype); }
static_assert(static_cast<Type>(FV_FLOAT16) == Type::kFloat16 &&
              static_cast<Type>(FV_BFLOAT16) == Type::kBfloat16);

// A job over some of a stream's tokens, which takes over its pending add.
RowJob read_rows(Stream<GpuTypes>& in, TokenRange tokens, const NormView& norm) {
  RowJob job{};
  job.images = in.images;
  job.first = tokens.first;
  job.count = tokens.count;
  job.stride = in.tokens;
  job.width = in.dim;
  job.in = in.values;
  job.product = std::exchange(in.pending, Product{});
  job.total = job.product.sums.data ? in.storage : nullptr;
  job.norm_weight = norm.weight;
  job.norm_bias = norm.bias;
  job.epsilon = norm.epsilon;
  return job;
}

// A job over all the rows of a product.
RowJob read_rows(const Product& product, int rows, int width) {
  RowJob job{};
  job.images = rows;
  job.count = job.stride = 1;
  job.width = width;
  job.product = product;
  return job;
}

}  // namespace

GpuPrimitives::LastProduct::LastProduct(void* scratch, const Stream& result) {
  Arena arena(scratch);
  const size_t rows = hopper::rows_of_all_parts(Cublas::padded_rows(result.rows()));
  sums = arena.take<float>(rows * round_up(result.dim, kWidthMultiple));
  row_scales = arena.take<float>(result.rows());
  bytes = arena.used();
}

// Scratch: [the previous layer's last product, later this one's][cuBLASLt's workspace][buffers]
GpuPrimitives::GpuPrimitives(const Context& context, const LayerArguments<GpuTypes>& arguments,
                             const Resources& resources)
    : context_(context), arena_(resources.scratch), last_(resources.scratch, arguments.out) {
  arena_.take(std::max(last_.bytes, LastProduct(nullptr, arguments.in).bytes));
  library_workspace_ = arena_.take(context.library.workspace_bytes());
  stream_ = static_cast<cudaStream_t>(resources.cuda_stream);
}

Queue GpuPrimitives::queue_for(const Linear& linear) {
  return {library_workspace_, arena_.take(linear.widened_bytes()), stream_};
}

Matrix GpuPrimitives::take(Matrix layout, int rows) {
  layout.data = arena_.take(layout.bytes(Cublas::padded_rows(rows)));
  return layout;
}

// Also called while counting, so that a call is refused before any of it is queued.
void GpuPrimitives::launch_rows(RowJob job) const {
  if (job.width > kMaxRowWidth) {
    refuse("On a GPU, the rows between layers, and those that are quantised, can be ", kMaxRowWidth,
           " wide, but one is ", job.width, ".");
  }
  job.overlaps = context_.wgmma;
  if (!arena_.only_counts()) run_rows(job, stream_);
}

void GpuPrimitives::write_operand(RowJob job, const Linear& reader, const Operand& operand) const {
  job.operand = operand.values;
  job.rotates = reader.rotates();
  job.row_scales = operand.row_scales;
  launch_rows(job);
}

void GpuPrimitives::rotate(const Product& values, int width, const Linear& reader,
                           const Operand& operand) const {
  write_operand(read_rows(values, operand.rows, width), reader, operand);
}

void GpuPrimitives::finish_pending(Stream& stream) const {
  if (stream.pending.sums.data) launch_rows(read_rows(stream, stream.all_tokens(), NormView{}));
}

Operand GpuPrimitives::gather_patches(const Patches& patches, const Linear& reader, Stream& out) {
  const Operand pixels{take(reader.input(), out.rows()), nullptr, out.rows()};
  if (arena_.only_counts()) return pixels;
  EmbedJob job{};
  job.pixels = patches.images.data;
  job.pixel_type = type_of(patches.images);
  job.positions = patches.positions.rank != 0 ? patches.positions.data : nullptr;
  job.position_type = type_of(patches.positions);
  job.prefix = patches.prefix;
  job.images = out.images;
  job.tokens = out.tokens;
  job.prefix_tokens = patches.prefix_tokens;
  job.dim = out.dim;
  job.channels = static_cast<int>(patches.images.shape[1]);
  job.height = static_cast<int>(patches.images.shape[2]);
  job.width = static_cast<int>(patches.images.shape[3]);
  job.patch_size = patches.size;
  job.patches = pixels.values;
  job.start = out.storage;
  run_embed(job, stream_);
  return pixels;
}

Operand GpuPrimitives::normalize(Stream& in, const NormView& norm, const Linear& reader) {
  const Operand operand{take(reader.input(), in.rows()), arena_.take<float>(in.rows()), in.rows()};
  write_operand(read_rows(in, in.all_tokens(), norm), reader, operand);
  return operand;
}

void GpuPrimitives::normalize(Stream& in, TokenRange keep, const NormView& norm, Stream& out) {
  RowJob job = read_rows(in, keep, norm);
  job.total = nullptr;  // an add is pending only if nothing reads `in` after this
  job.out = out.storage;
  launch_rows(job);
}

Operand GpuPrimitives::multiply(const Operand& in, const Linear& linear, Activation activation,
                                const Linear& reader) {
  const Operand out{take(reader.input(), in.rows), last_.row_scales, in.rows};
  const Matrix activated =
      reader.rotates() ? take({nullptr, Type::kFloat16, linear.outputs()}, in.rows) : out.values;
  void* sums = linear.needs_sums(activated) ? arena_.take(linear.sums_bytes(in.rows)) : nullptr;
  const Queue queue = queue_for(linear);
  DeviceLinear::Reader then_rotate;
  if (reader.rotates())
    then_rotate = [&](const Product& values) { rotate(values, linear.outputs(), reader, out); };

  if (!arena_.only_counts()) {
    linear.apply(in, activation, activated, sums, queue, then_rotate);
  } else if (then_rotate) {
    then_rotate({});  // checks the width
  }
  return out;
}

void GpuPrimitives::multiply_add(const Operand& in, const Linear& linear, const Stream* residual,
                                 Stream& out) {
  const Queue queue = queue_for(linear);
  RowJob add = read_rows(Product{}, in.rows, out.dim);
  add.in = residual ? residual->values : nullptr;
  add.total = out.storage;
  if (arena_.only_counts()) return launch_rows(add);

  const bool in_place = out.may_defer && add.in == out.storage;
  if (in_place && linear.outputs() == out.dim && linear.can_add(in.rows))
    return linear.add_to(in, out.storage, queue);
  add.product = linear.multiply(in, last_.sums, queue);
  if (in_place) {
    out.pending = add.product;
  } else {
    launch_rows(add);
  }
}

GpuTypes::Qkv GpuPrimitives::project_qkv(Stream& in, const NormView& norm, const Linear& linear,
                                         const AttentionOptions&) {
  const Operand normed = normalize(in, norm, linear);
  Matrix layout{nullptr, linear.rotates() ? Type::kFloat16 : normed.values.type, linear.outputs()};
  layout.planes = normed.values.planes > 1 ? 2 : 1;
  const Qkv qkv{take(layout, in.rows()), in.images, in.tokens, normed.values};
  void* sums = linear.needs_sums(qkv.values) ? arena_.take(linear.sums_bytes(in.rows())) : nullptr;
  const Queue queue = queue_for(linear);
  if (!arena_.only_counts()) linear.apply(normed, std::nullopt, qkv.values, sums, queue);
  return qkv;
}

Operand GpuPrimitives::attend(const Qkv& qkv, const AttentionOptions& options,
                              const Linear& reader) {
  const Operand out{qkv.spent_operand, last_.row_scales, qkv.images * options.queries};
  AttentionJob job{};
  job.qkv = qkv.values;
  job.out =
      reader.rotates() ? take({nullptr, qkv.values.type, out.values.width}, out.rows) : out.values;
  job.images = qkv.images;
  job.queries = options.queries;
  job.keys = qkv.keys;
  job.heads = options.heads;
  job.head_size = options.head_size;
  job.scale = options.scale;
  job.score_bias = options.score_bias;
  if (arena_.only_counts()) return out;

  if (context_.wgmma && hopper::suits_attention(job)) {
    hopper::run_attention(job, context_.card.multiprocessors, stream_);
  } else if (context_.card.has_tensor_cores() && qkv.values.type != Type::kFloat32) {
    run_attention(job, stream_);
  } else {
    run_attention_fma(job, stream_);
  }
  if (reader.rotates()) rotate({job.out}, options.heads * options.head_size, reader, out);
  return out;
}

void GpuPrimitives::mean(Stream& in, TokenRange keep, Stream& out) {
  if (arena_.only_counts()) return;
  finish_pending(in);
  MeanJob job{};
  job.in = in.values;
  job.out = out.storage;
  job.images = in.images;
  job.first = keep.first;
  job.count = keep.count;
  job.stride = in.tokens;
  job.width = in.dim;
  run_mean(job, stream_);
}

void GpuPrimitives::map_rows(Stream& in, const RowFunction& function, const Stream& other,
                             Stream& out) {
  if (arena_.only_counts()) return;
  finish_pending(in);
  run_row_function({function, in.values, other.values, out.storage, in.rows(), in.dim}, stream_);
}

}  // namespace fused_vit::cuda
