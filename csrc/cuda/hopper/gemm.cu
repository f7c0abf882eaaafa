// A persistent product: each block takes tile after tile. One thread, the producer, keeps a ring of
// stages filled by TMA. Warpgroups, the consumers, multiply them and run the epilogue.
#include "base/arithmetic.h"
#include "cuda/hopper/hopper.h"
#include "cuda/hopper/slab.h"
#include "cuda/hopper/tensor_map.h"
#include "cuda/hopper/tma.h"
#include "cuda/kernels/activation.h"
#include "cuda/kernels/runtime.h"

namespace fused_vit::cuda::hopper {
namespace {

// A unit is the tiles of one cluster, over one part of the depth.
struct Arguments {
  CUtensorMap left, weights, out;
  GemmJob job;
  int units_across, units_in_part, units;
  int steps;  // of one part
};

template <class Element, int Index>
struct Gemm {
  static constexpr int kRows = kTilings[Index].rows, kColumns = kTilings[Index].columns;
  static constexpr int kCluster = kTilings[Index].cluster, kStages = kTilings[Index].stages;
  static constexpr int kConsumers = kTilings[Index].consumers, kConsumerWarps = 4 * kConsumers;
  // Registers move between whole warpgroups, so two consumers need one around their producer.
  static constexpr int kThreads = kConsumers == 2 ? 3 * kWarpgroup : kWarpgroup + kWarp;
  static constexpr int kRowTiles = kRows / kWarpgroupRows,
                       kStepDepth = kStepBytes / sizeof(Element);

  using Sum = std::conditional_t<sizeof(Element) == 1, int32_t, float>;
  using Sums = Sum[kRowTiles][kColumns / 2];
  using Half = std::conditional_t<sizeof(Element) == 1, __half, Element>;  // of a 16-bit result
  using Ring = RingPosition<kStages>;

  struct Stage {
    char left[kRows * kStepBytes], weights[kColumns * kStepBytes];
  };
  struct Shared {
    Stage stages[kStages];
    char slabs[kConsumerWarps][kRowTiles][kFloatSlabBytes];
    float2 scale_and_bias[kConsumerWarps][kColumns];
    Barrier full[kStages], empty[kStages];
  };

  // Units go along the rows of the result, so those that run together share `left` in L2.
  struct Tile {
    FUSED_VIT_DEVICE Tile(const Arguments& a, unsigned unit)
        : part(unit / a.units_in_part),
          row(unit % a.units_in_part / a.units_across * kRows),
          column((unit % a.units_across * kCluster + blockIdx.x % kCluster) * kColumns) {}
    int part, row, column;
  };

  static FUSED_VIT_DEVICE void produce(const Arguments& a) {
    Shared& shared = shared_as<Shared>();
    const int first_unit = blockIdx.x / kCluster;
    const auto weights_at = [&](const Tile& tile, int step) {
      return Corner{(tile.part * a.steps + step) * kStepDepth, tile.column};
    };
    // This announces the stage's `left` too, which follows, partly from the cluster's other blocks.
    const auto load_weights = [&](const Tile& tile, int step, int stage) {
      shared.full[stage].arrive_and_expect(sizeof(Stage));
      load_box(shared.stages[stage].weights, a.weights, weights_at(tile, step), shared.full[stage]);
    };

    // The first tile's weights can travel while the previous kernel still runs.
    prefetch_map(a.left);
    prefetch_map(a.out);
    const Tile first(a, first_unit);
    for (int step = 0; step < a.steps; ++step) {
      if (step < kStages) {
        load_weights(first, step, step);
      } else if (first.row == 0) {
        prefetch_box(a.weights, weights_at(first, step));
      }
    }
    wait_for_previous_kernel();
    let_next_kernel_start();

    Ring ring;
    const int own_rows = blockIdx.x % kCluster * (kRows / kCluster);
    for (int unit = first_unit; unit < a.units; unit += gridDim.x / kCluster) {
      const Tile tile(a, unit);
      for (int step = 0; step < a.steps; ++step, ring.advance()) {
        if (unit != first_unit || step >= kStages) {
          shared.empty[ring.stage].wait(ring.parity ^ 1);
          load_weights(tile, step, ring.stage);
        }
        load_box<kCluster>(shared.stages[ring.stage].left + own_rows * kStepBytes, a.left,
                           {weights_at(tile, step).column, tile.row + own_rows},
                           shared.full[ring.stage]);
      }
    }
  }

  // Each producer of the cluster writes into this block's stage, so each is told.
  static FUSED_VIT_DEVICE void release(int stage) {
    Barrier& empty = shared_as<Shared>().empty[stage];
    const int lane = threadIdx.x % kWarp;
    if (lane < kCluster) kCluster == 1 ? empty.arrive() : empty.arrive_in(lane);
  }

  // Leaves the last step's products running, and returns their stage.
  static FUSED_VIT_DEVICE int multiply(Sums& sums, Ring& ring, int steps) {
    Shared& shared = shared_as<Shared>();
    int previous = 0;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring.advance()) {
      shared.full[ring.stage].wait(ring.parity);
      const Descriptor left(shared.stages[ring.stage].left);
      const Descriptor weights(shared.stages[ring.stage].weights);
      begin_products();
#pragma unroll
      for (int k = 0; k < kStepBytes; k += kMmaBytes) {
#pragma unroll
        for (int i = 0; i < kRowTiles; ++i) {
          wgmma<Element>(sums[i], left.at(i * kWarpgroupRows * kStepBytes + k), weights.at(k));
        }
      }
      commit_products();
      wait_for_products<1>();
      if (step > 0) release(previous);
      previous = ring.stage;
    }
    return previous;
  }

  // Before the product, so that the epilogue does not wait for global memory.
  static FUSED_VIT_DEVICE void fetch_scale_and_bias(const GemmJob& job, const Tile& tile,
                                                    int warp) {
#pragma unroll
    for (int first = 0; first < kColumns; first += kWarp) {
      const int i = first + threadIdx.x % kWarp, column = tile.column + i;
      shared_as<Shared>().scale_and_bias[warp][i] =
          job.epilogue.scale && column < job.out.width
              ? float2{job.epilogue.scale[column], job.epilogue.bias[column]}
              : float2{1, 0};
    }
    __syncwarp();
  }

  static FUSED_VIT_DEVICE void write_slab(const Matrix& out, char* slab, const float* values) {
    if (out.type == Type::kFloat32) return write_float_slab(slab, values);
    write_half_slab<Half>(slab, values);
    if (std::is_same_v<Half, __nv_bfloat16> && out.planes > 1) {
      write_half_slab(slab + kHalfSlabBytes, values,
                      [](float x, float y) { return narrow_rest(x, y, narrow<Half>(x, y)); });
    }
  }

  // The layers of the result's map are its planes, or the parts of the depth.
  static FUSED_VIT_DEVICE void store_slabs(const Arguments& a, Corner corner, int warp) {
#pragma unroll 1
    for (int i = 0; i < kRowTiles; ++i, corner.row += kWarpgroupRows) {
      const char* slab = shared_as<Shared>().slabs[warp][i];
      if (a.job.adds) {
        add_box(a.out, corner, slab);
      } else if (a.job.out.planes == 1) {
        store_box(a.out, corner, slab);
      } else {
#pragma unroll 1
        for (int plane = 0; plane < a.job.out.planes; ++plane) {
          store_box(a.out, {corner.column, corner.row, plane},
                    slab + (plane == a.job.out.low_plane) * kHalfSlabBytes);
        }
      }
    }
  }

  static FUSED_VIT_DEVICE void finish(const Arguments& a, const Tile& tile, Sums& sums,
                                      const float (&row_scales)[kRowTiles][2], int warp) {
    Shared& shared = shared_as<Shared>();
#pragma unroll
    for (int column = 0; column < kColumns; column += kSlabColumns) {
#pragma unroll
      for (int i = 0; i < kRowTiles; ++i) {
        float values[kSlabValues];
#pragma unroll
        for (int j = 0; j < kSlabValues; j += 4) {
          const float4 pair = *reinterpret_cast<const float4*>(
              &shared.scale_and_bias[warp][column + 2 * j + threadIdx.x % 4 * 2]);
#pragma unroll
          for (int e = 0; e < 4; ++e) {
            float sum = static_cast<float>(sums[i][column / 2 + j + e]);
            if constexpr (sizeof(Element) == 1) sum *= row_scales[i][e / 2];
            values[j + e] = e % 2 ? sum * pair.z + pair.w : sum * pair.x + pair.y;
          }
        }
        activate(a.job.epilogue, values);
        if (i == 0) wait_for_stores();
        write_slab(a.job.out, shared.slabs[warp][i], values);
      }
      hand_over_to_tma();
      if (elected())
        store_slabs(a, {tile.column + column, tile.row + warp % 4 * kWarpRows, tile.part}, warp);
    }
  }

  // Named barriers 1 and 2 pass the tensor cores from one consumer to the other. That also keeps a
  // consumer from waiting for a stage more than one phase ahead, which a parity can't tell.
  static FUSED_VIT_DEVICE void wait_for_turn(int consumer) {
    asm volatile("bar.sync %0, %1;" ::"r"(1 + consumer), "n"(2 * kWarpgroup) : "memory");
  }
  static FUSED_VIT_DEVICE void end_turn(int consumer) {
    asm volatile("bar.arrive %0, %1;" ::"r"(2 - consumer), "n"(2 * kWarpgroup) : "memory");
  }

  static FUSED_VIT_DEVICE void consume(const Arguments& a, int warp) {
    const int consumer = warp / 4, clusters = gridDim.x / kCluster;
    Ring ring;
    ring.skip(consumer * a.steps);
    for (int unit = blockIdx.x / kCluster + consumer * clusters; unit < a.units;
         unit += kConsumers * clusters) {
      const Tile tile(a, unit);
      fetch_scale_and_bias(a.job, tile, warp);
      wait_for_previous_kernel();
      float row_scales[kRowTiles][2];
#pragma unroll
      for (int i = 0; i < 2 * kRowTiles; ++i) {
        const int row = tile.row + i / 2 * kWarpgroupRows + warp % 4 * kWarpRows + i % 2 * 8 +
                        threadIdx.x % kWarp / 4;
        const bool scaled = sizeof(Element) == 1 && a.job.epilogue.row_scales && row < a.job.rows;
        row_scales[i / 2][i % 2] = scaled ? a.job.epilogue.row_scales[row] : 1;
      }

      Sums sums = {};  // if they start undefined, nvcc 12 waits after each wgmma
      pin(sums);
      if (kConsumers == 2 && unit >= clusters) wait_for_turn(consumer);
      const int last_stage = multiply(sums, ring, a.steps);
      if (kConsumers == 2 && unit + clusters < a.units) end_turn(consumer);
      wait_for_products<0>();
      pin(sums);
      release(last_stage);
      ring.skip((kConsumers - 1) * a.steps);
      finish(a, tile, sums, row_scales, warp);
    }
    wait_for_stores();
  }

  static FUSED_VIT_DEVICE void run(const Arguments& a) {
    const int warp = warp_index();
    if (threadIdx.x < kStages) {
      shared_as<Shared>().full[threadIdx.x].init(1);
      shared_as<Shared>().empty[threadIdx.x].init(4 *
                                                  kCluster);  // a consumer's warps in each block
      publish_barriers();
    }
    __syncthreads();
    if (kCluster > 1) sync_cluster();
    // Three warpgroups start with 168 registers a thread, and share them out as 40 + 232 + 232.
    if (warp >= kConsumerWarps) {
      if constexpr (kConsumers == 2) asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
      if (warp == kConsumerWarps && elected()) produce(a);
      __syncwarp();
    } else {
      if constexpr (kConsumers == 2) asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
      consume(a, warp);
    }
    if (kCluster > 1) sync_cluster();  // no block leaves while another may still signal it
  }
};

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, 1)
    wgmma_gemm_kernel(const __grid_constant__ Arguments arguments) {
  Kernel::run(arguments);
}

template <class Element, int Index = 0>
void launch_gemm(const GemmJob& job, const GemmPlan& plan, cudaStream_t stream) {
  if constexpr (Index + 1 < kTilingCount) {
    if (plan.tiling != Index) return launch_gemm<Element, Index + 1>(job, plan, stream);
  }
  using Kernel = Gemm<Element, Index>;
  const Matrix& out = job.out;
  const int depth = job.left.stride();
  Array result{out.data, out.type, out.width, job.rows, out.stride()};
  result.layers = out.planes * plan.parts;
  result.layer_stride = out.planes > 1 ? out.width : int64_t{job.rows} * out.width;

  Arguments a;
  a.left = tensor_map({job.left.data, job.left.type, depth, job.rows, depth}, Kernel::kStepDepth,
                      Kernel::kRows / Kernel::kCluster);
  a.weights = tensor_map({job.weights, job.left.type, depth, out.width, depth}, Kernel::kStepDepth,
                         Kernel::kColumns);
  a.out = tensor_map(result, kSlabColumns, kWarpRows);
  a.job = job;
  a.units_across = ceil_div(out.width, Kernel::kColumns * Kernel::kCluster);
  a.units_in_part = a.units_across * ceil_div(job.rows, Kernel::kRows);
  a.units = a.units_in_part * plan.parts;
  a.steps = ceil_div(depth, Kernel::kStepDepth) / plan.parts;

  Grid grid{dim3(plan.blocks), Kernel::kThreads, sizeof(typename Kernel::Shared)};
  grid.cluster = Kernel::kCluster;
  grid.overlaps = job.overlaps;
  launch(wgmma_gemm_kernel<Kernel>, grid, stream, a);
}

}  // namespace

void run_gemm(const GemmJob& job, const GemmPlan& plan, cudaStream_t stream) {
  if (job.left.type == Type::kInt8) return launch_gemm<int8_t>(job, plan, stream);
  if (job.left.type == Type::kFloat16) return launch_gemm<__half>(job, plan, stream);
  launch_gemm<__nv_bfloat16>(job, plan, stream);
}

}  // namespace fused_vit::cuda::hopper
