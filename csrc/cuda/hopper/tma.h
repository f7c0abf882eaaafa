// PTX for the tensor memory accelerator, and the barriers that its copies complete on.
#pragma once

#include <cuda.h>

#include "cuda/kernels/chunk.h"

namespace fused_vit::cuda::hopper {

// A swizzle repeats every 1024 bytes of the address, so tiles start at multiples of that.
template <class Layout>
FUSED_VIT_DEVICE Layout& shared_as() {
  extern __shared__ __align__(1024) char tiles[];
  return *reinterpret_cast<Layout*>(tiles);
}

// Tells the compiler that all lanes have the same value, which can then stay in a uniform register.
FUSED_VIT_DEVICE int warp_index() { return __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0); }

// True in one lane of a converged warp, and always the same one.
FUSED_VIT_DEVICE bool elected() {
  uint32_t chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(chosen));
  return chosen;
}

// An mbarrier. A phase ends when all arrivals have come, and all the bytes that were announced.
class Barrier {
 public:
  FUSED_VIT_DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals)
                 : "memory");
  }
  FUSED_VIT_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }
  // At this barrier's twin in a block of the cluster.
  FUSED_VIT_DEVICE void arrive_in(int block) {
    asm volatile(
        "{ .reg .b32 twin; mapa.shared::cluster.u32 twin, %0, %1;"
        "  mbarrier.arrive.shared::cluster.b64 _, [twin]; }" ::"r"(address()),
        "r"(block)
        : "memory");
  }
  FUSED_VIT_DEVICE void arrive_and_expect(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }
  // Until the phase of this parity has ended. On a new barrier, parity 1 counts as ended.
  FUSED_VIT_DEVICE void wait(int parity) {
    asm volatile(
        "{ .reg .pred ended;\n"
        "AGAIN: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
        "  @!ended bra AGAIN; }" ::"r"(address()),
        "r"(parity)
        : "memory");
  }
  FUSED_VIT_DEVICE uint32_t address() const { return shared_address(&state_); }

 private:
  uint64_t state_;
};

// After Barrier::init, and before the threads meet.
FUSED_VIT_DEVICE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

FUSED_VIT_DEVICE void sync_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// A position in a ring of stages, each with a `full` and an `empty` barrier.
template <int Stages>
struct RingPosition {
  int stage = 0, parity = 0;

  FUSED_VIT_DEVICE void advance() {
    if (++stage == Stages) stage = 0, parity ^= 1;
  }
  FUSED_VIT_DEVICE void skip(int steps) {
    parity ^= (stage + steps) / Stages % 2;
    stage = (stage + steps) % Stages;
  }
};

// The first element of a box.
struct Corner {
  int column, row, layer = 0;
};

#define FUSED_VIT_BOX(map, corner) "l"(&map), "r"(corner.column), "r"(corner.row), "r"(corner.layer)

FUSED_VIT_DEVICE void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

FUSED_VIT_DEVICE void prefetch_box(const CUtensorMap& map, Corner corner) {
  asm volatile(
      "cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::FUSED_VIT_BOX(map, corner)
      : "memory");
}

// With several Blocks, the box lands at the same place in each block of the cluster.
template <int Blocks = 1>
FUSED_VIT_DEVICE void load_box(void* to, const CUtensorMap& map, Corner corner, Barrier& landed) {
  if constexpr (Blocks == 1) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%4], [%0, {%1, %2, %3}], [%5];" ::FUSED_VIT_BOX(map, corner),
        "r"(shared_address(to)), "r"(landed.address())
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".multicast::cluster [%4], [%0, {%1, %2, %3}], [%5], %6;" ::FUSED_VIT_BOX(map, corner),
        "r"(shared_address(to)), "r"(landed.address()), "h"(uint16_t{(1 << Blocks) - 1})
        : "memory");
  }
}

// Between a warp's own accesses to shared memory and a copy of it.
FUSED_VIT_DEVICE void hand_over_to_tma() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  __syncwarp();
}

FUSED_VIT_DEVICE void store_box(const CUtensorMap& map, Corner corner, const void* from) {
  asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];" ::
                   FUSED_VIT_BOX(map, corner),
               "r"(shared_address(from))
               : "memory");
}

// L2 does the adding, so the old values never travel to the multiprocessor.
FUSED_VIT_DEVICE void add_box(const CUtensorMap& map, Corner corner, const void* from) {
  asm volatile(
      "cp.reduce.async.bulk.tensor.3d.global.shared::cta.add.bulk_group"
      " [%0, {%1, %2, %3}], [%4];" ::FUSED_VIT_BOX(map, corner),
      "r"(shared_address(from))
      : "memory");
}

// Until this warp's stores have read their shared memory.
FUSED_VIT_DEVICE void wait_for_stores() {
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
  __syncwarp();
}

}  // namespace fused_vit::cuda::hopper
