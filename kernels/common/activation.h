// The activation functions of a GEMM's epilogue, for the kernels and the CPU backend alike.
// Each is within a few FP32 roundings of |x|, and keeps a NaN. As in PyTorch, GELU and SiLU of -infinity are NaN.
#pragma once

#ifndef __CUDACC_RTC__
#include <cmath>
#endif

namespace gemmsmith {

enum class Activation : unsigned char { kNone, kGelu, kGeluTanh, kSilu, kRelu, kRelu2 };

constexpr Activation kActivations[] = {Activation::kGelu, Activation::kGeluTanh, Activation::kSilu, Activation::kRelu,
                                       Activation::kRelu2};

// As users spell it.
constexpr const char* name_of(Activation activation) {
    constexpr const char* kNames[] = {"none", "gelu", "gelu_tanh", "silu", "relu", "relu2"};
    return kNames[static_cast<int>(activation)];
}

// On a GPU, this and the next are one instruction each, with an error of at most two units in the last place.
inline float fast_exp2(float x) {
#ifdef __CUDA_ARCH__
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
#else
    return exp2f(x);
#endif
}

inline float fast_reciprocal(float x) {
#ifdef __CUDA_ARCH__
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
#else
    return 1 / x;
#endif
}

// The probability that a standard normal variable exceeds t >= 0. That is erfc(t / sqrt(2)) / 2, in a third of erfcf's
// instructions, and without the cancellation of 1 - erf. The polynomial is a weighted minimax fit of its logarithm,
// with an absolute error of 6e-8 in the result. It falls monotonically to -infinity, so t needs no clamp.
inline float normal_tail(float t) {
    float log2_tail = fmaf(-5.16250465e-9F, t, 2.3200765e-7F);
    log2_tail = fmaf(log2_tail, t, -4.18090713e-6F);
    log2_tail = fmaf(log2_tail, t, 3.77540528e-5F);
    log2_tail = fmaf(log2_tail, t, -1.53957022e-4F);
    log2_tail = fmaf(log2_tail, t, -2.36828739e-4F);
    log2_tail = fmaf(log2_tail, t, 7.20058149e-3F);
    log2_tail = fmaf(log2_tail, t, -5.25862947e-2F);
    log2_tail = fmaf(log2_tail, t, -0.459182352F);
    log2_tail = fmaf(log2_tail, t, -1.15110755F);
    return fast_exp2(fmaf(log2_tail, t, -1.0F));
}

// Kernels pass a constant, so that only one case is left after inlining.
__attribute__((always_inline)) inline float activate(Activation activation, float x) {
    constexpr float kLog2OfE = 1.44269504F;
    constexpr float kTanhFactor = -2 * 0.797884561F * kLog2OfE;  // (1 + tanh(y)) / 2 is sigmoid(2y)
    switch (activation) {
        case Activation::kGelu: {
            const float tail = normal_tail(fabsf(x));
            return x * (x < 0 ? tail : 1 - tail);
        }
        case Activation::kGeluTanh:
            return x * fast_reciprocal(1 + fast_exp2(x * fmaf(x * x, 0.044715F * kTanhFactor, kTanhFactor)));
        case Activation::kSilu:
            return x * fast_reciprocal(1 + fast_exp2(x * -kLog2OfE));
        case Activation::kRelu:
            return x < 0 ? 0 : x;
        case Activation::kRelu2:
            return x < 0 ? 0 : x * x;
        default:
            return x;
    }
}

}  // namespace gemmsmith
