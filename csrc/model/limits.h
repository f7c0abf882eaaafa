// The largest sizes that a program may have, which kernels can rely on.
#pragma once

namespace fused_vit {

constexpr int kMaxHeadSize = 128;
constexpr int kMaxTokens = 1 << 16;  // a 4096x4096 image in 16x16 patches
constexpr int kMaxSide = 1 << 20;    // of a weight; keeps sums and small multiples inside an int

}  // namespace fused_vit
