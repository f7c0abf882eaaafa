// The activations, and the minimax polynomials behind them, constant term first.
#pragma once

namespace fused_vit {

enum class Activation { kGelu, kQuickGelu };
constexpr const char* kActivationNames[] = {"gelu", "quick_gelu"};

constexpr float kLog2E = 1.44269504f;

// 2^x on [-0.5, 0.5], to a relative error of 1e-7.
constexpr float kExp2Fit[] = {1.0f,          0.693146978f,   0.24022242f,
                              0.0555073375f, 0.00967151667f, 0.00132647387f};
// The same to 1e-4.
constexpr float kFastExp2Fit[] = {1.0f, 0.693282888f, 0.24221098f, 0.0550091019f};

// GELU(x) = max(x, 0) - t * Phi(-t), where t = |x| and Phi is the normal distribution function.
// This is log2 Phi(-t) on [0, kGeluReach], weighted so that GELU's error stays near 1e-7. Further
// out the second term is below 1e-8.
constexpr float kGeluReach = 6.0f;
constexpr float kGeluTailFit[] = {-1.0f,          -1.1511338f,      -0.458971018f,  -0.0531561392f,
                                  0.00792236091f, -0.000722887701f, 2.79812525e-05f};

constexpr float kQuickGeluSlope = 1.702f;

}  // namespace fused_vit
