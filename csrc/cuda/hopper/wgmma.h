// PTX for wgmma, in which the four warps of a warpgroup multiply 64 rows, 16 each, while they go
// on.
//
// Of a warp's sums[16][Columns], a lane holds the same values as with mma: index 4 * j + 2 * r + e
// is row 8 * r + lane / 4, column 8 * j + lane % 4 * 2 + e.
#pragma once

#include "cuda/kernels/chunk.h"

namespace fused_vit::cuda::hopper {

constexpr int kWarpgroup = 4 * kWarp, kWarpgroupRows = 64, kWarpRows = 16;
constexpr int kMmaBytes = 32;  // of the depth, in one instruction

// A tile in shared memory, with rows of 128 bytes in TMA's swizzle. A tile is only one
// swizzle wide, so the descriptor's offset from one to the next is left at zero.
class Descriptor {
 public:
  FUSED_VIT_DEVICE explicit Descriptor(const void* tile)
      : start_(shared_address(tile) % (1 << 18) / 16) {}

  FUSED_VIT_DEVICE uint64_t at(int bytes) const {
    constexpr uint64_t kSwizzle128 = uint64_t{1} << 62, kEightRowsApart = uint64_t{1024 / 16} << 32;
    return kSwizzle128 | kEightRowsApart | (start_ + bytes / 16);
  }

 private:
  uint32_t start_;
};

// Before a batch of wgmma, so that it sees what the thread has put in its registers.
FUSED_VIT_DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
FUSED_VIT_DEVICE void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}
template <int Pending>
FUSED_VIT_DEVICE void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// Keeps the compiler from moving a use of these registers across a fence or a wait.
template <class Value, int Count>
FUSED_VIT_DEVICE void pin(Value (&values)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    if constexpr (std::is_array_v<Value>) {
      pin(values[i]);
    } else if constexpr (std::is_same_v<Value, float>) {
      asm volatile("" : "+f"(values[i])::"memory");
    } else {
      asm volatile("" : "+r"(values[i])::"memory");
    }
  }
}

// Inline PTX has no arrays, so each count of sums is spelt out.
// clang-format off
#define FUSED_VIT_NAMES_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define FUSED_VIT_NAMES_16 FUSED_VIT_NAMES_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define FUSED_VIT_NAMES_32 FUSED_VIT_NAMES_16 \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define FUSED_VIT_NAMES_48 FUSED_VIT_NAMES_32 \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define FUSED_VIT_NAMES_64 FUSED_VIT_NAMES_48 \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define FUSED_VIT_EIGHT(kind, i) \
  kind(sums[i]), kind(sums[i + 1]), kind(sums[i + 2]), kind(sums[i + 3]), \
  kind(sums[i + 4]), kind(sums[i + 5]), kind(sums[i + 6]), kind(sums[i + 7])
#define FUSED_VIT_SUMS_8(kind) FUSED_VIT_EIGHT(kind, 0)
#define FUSED_VIT_SUMS_16(kind) FUSED_VIT_SUMS_8(kind), FUSED_VIT_EIGHT(kind, 8)
#define FUSED_VIT_SUMS_32(kind) FUSED_VIT_SUMS_16(kind), FUSED_VIT_EIGHT(kind, 16), FUSED_VIT_EIGHT(kind, 24)
#define FUSED_VIT_SUMS_48(kind) FUSED_VIT_SUMS_32(kind), FUSED_VIT_EIGHT(kind, 32), FUSED_VIT_EIGHT(kind, 40)
#define FUSED_VIT_SUMS_64(kind) FUSED_VIT_SUMS_48(kind), FUSED_VIT_EIGHT(kind, 48), FUSED_VIT_EIGHT(kind, 56)

// The first operand after the sums says whether to add to them, and `rest` names the others.
#define FUSED_VIT_WGMMA(form, count, kind, rest, ...)                           \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #count ", 0;"                        \
               "  wgmma.mma_async.sync.aligned.m64" form " {" FUSED_VIT_NAMES_##count \
               "}, " rest "; }" : FUSED_VIT_SUMS_##count(kind) : __VA_ARGS__)

#define FUSED_VIT_WGMMA_16_BITS(columns, count, rest, ...)                                \
  if constexpr (std::is_same_v<Element, __half>) {                                        \
    FUSED_VIT_WGMMA("n" #columns "k16.f32.f16.f16", count, "+f", rest, __VA_ARGS__);   \
  } else {                                                                                \
    FUSED_VIT_WGMMA("n" #columns "k16.f32.bf16.bf16", count, "+f", rest, __VA_ARGS__); \
  }
// clang-format on

// sums += a * b^T, both in shared memory with the depth along their rows.
template <class Element, class Sum, int Count>
FUSED_VIT_DEVICE void wgmma(Sum (&sums)[Count], uint64_t a, uint64_t b) {
  static_assert(Count == 48 || Count == 64);
  if constexpr (sizeof(Element) == 1 && Count == 48) {
    FUSED_VIT_WGMMA("n96k32.s32.s8.s8", 48, "+r", "%49, %50, p", "n"(1), "l"(a), "l"(b));
  } else if constexpr (sizeof(Element) == 1) {
    FUSED_VIT_WGMMA("n128k32.s32.s8.s8", 64, "+r", "%65, %66, p", "n"(1), "l"(a), "l"(b));
  } else if constexpr (Count == 48) {
    FUSED_VIT_WGMMA_16_BITS(96, 48, "%49, %50, p, 1, 1, 0, 0", "n"(1), "l"(a), "l"(b))
  } else {
    FUSED_VIT_WGMMA_16_BITS(128, 64, "%65, %66, p, 1, 1, 0, 0", "n"(1), "l"(a), "l"(b))
  }
}

// The same with `a` in registers, as mma has it, and = unless it `adds`. With DepthDown, the depth
// runs down b's rows.
template <class Element, bool DepthDown, int Count>
FUSED_VIT_DEVICE void wgmma(float (&sums)[Count], const uint32_t (&a)[4], uint64_t b, int adds) {
#define FUSED_VIT_INPUTS \
  "r"(adds), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int{DepthDown})
  static_assert(Count == 8 || Count == 16 || Count == 32);
  if constexpr (Count == 8) {
    FUSED_VIT_WGMMA_16_BITS(16, 8, "{%9, %10, %11, %12}, %13, p, 1, 1, %14", FUSED_VIT_INPUTS)
  } else if constexpr (Count == 16) {
    FUSED_VIT_WGMMA_16_BITS(32, 16, "{%17, %18, %19, %20}, %21, p, 1, 1, %22", FUSED_VIT_INPUTS)
  } else {
    FUSED_VIT_WGMMA_16_BITS(64, 32, "{%33, %34, %35, %36}, %37, p, 1, 1, %38", FUSED_VIT_INPUTS)
  }
#undef FUSED_VIT_INPUTS
}

}  // namespace fused_vit::cuda::hopper
