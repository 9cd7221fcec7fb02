// The nonlinearity between the two GEMMs of an MLP or an expert, for the kernels and the CPU backend alike.
#pragma once

#include "kernels/common/activation.h"

namespace gemmsmith {

// With g = min(gate, clamp) and u = min(max(up, -clamp), clamp):
enum class GateKind : unsigned char {
    kSwiglu,     // g * sigmoid(alpha * g) * (u + beta)
    kGeglu,      // gelu(g) * u
    kGegluTanh,  // gelu_tanh(g) * u
    kSitu,       // alpha * tanh(g / alpha) * sigmoid(g) * beta * tanh(u / beta); with a beta of 0, u stays as it is
    kRelu2,      // relu(g)^2. It has no up, so the first GEMM is as wide as the second is long
};

constexpr GateKind kGateKinds[] = {GateKind::kSwiglu, GateKind::kGeglu, GateKind::kGegluTanh, GateKind::kSitu,
                                   GateKind::kRelu2};

// As users spell it.
constexpr const char* name_of(GateKind kind) {
    constexpr const char* kNames[] = {"swiglu", "geglu", "geglu_tanh", "situ", "relu2"};
    return kNames[static_cast<int>(kind)];
}

struct GateFunction {
    float clamp = 0;  // infinite for none
    float alpha = 1;
    float beta = 0;
    GateKind kind = GateKind::kSwiglu;

    [[nodiscard]] constexpr bool has_up() const { return kind != GateKind::kRelu2; }
    // How many of the first GEMM's columns give one value.
    [[nodiscard]] constexpr int inputs() const { return has_up() ? 2 : 1; }
};

// Unlike fminf and fmaxf, these keep a NaN in `value`.
inline float at_most(float value, float limit) {
#ifdef __CUDA_ARCH__
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(limit));
    return value;
#else
    return value > limit ? limit : value;
#endif
}

inline float at_least(float value, float limit) {
#ifdef __CUDA_ARCH__
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(limit));
    return value;
#else
    return value < limit ? limit : value;
#endif
}

template <GateKind kKind>
__attribute__((always_inline)) inline float gated(const GateFunction& function, float gate, float up) {
    constexpr float kLog2OfE = 1.44269504F;
    const float g = at_most(gate, function.clamp);
    const float u = at_least(at_most(up, function.clamp), -function.clamp);
    if constexpr (kKind == GateKind::kSwiglu) {
        return g * fast_reciprocal(1 + fast_exp2(g * (function.alpha * -kLog2OfE))) * (u + function.beta);
    } else if constexpr (kKind == GateKind::kSitu) {
        const float soft_gate = function.alpha * tanhf(g * fast_reciprocal(function.alpha));
        const float soft_up = function.beta == 0 ? u : function.beta * tanhf(u * fast_reciprocal(function.beta));
        return soft_gate * fast_reciprocal(1 + fast_exp2(g * -kLog2OfE)) * soft_up;
    } else if constexpr (kKind == GateKind::kRelu2) {
        return activate(Activation::kRelu2, g);
    } else {
        return activate(kKind == GateKind::kGeglu ? Activation::kGelu : Activation::kGeluTanh, g) * u;
    }
}

// Adding a beta of -0 changes no value, so the compiler drops it.
__attribute__((always_inline)) inline float clamped_swiglu(float gate, float up, float clamp) {
    return gated<GateKind::kSwiglu>({.clamp = clamp, .beta = -0.0F}, gate, up);
}

// Calls body(apply), where apply(gate, up) is the function. So a kernel branches on the kind once, outside its loops.
// Plain SwiGLU has a case of its own, since the clamp is a third of its instructions.
template <typename Body>
__attribute__((always_inline)) inline void with_gate_function(const GateFunction& function, const Body& body) {
    constexpr float kLargestFloat = 0x1.fffffep127F;
    if (function.kind == GateKind::kSwiglu) {
        if (function.clamp > kLargestFloat && function.alpha == 1 && function.beta == 0) {
            body([](float gate, float up) { return activate(Activation::kSilu, gate) * up; });
        } else {
            body([&](float gate, float up) { return gated<GateKind::kSwiglu>(function, gate, up); });
        }
    } else if (function.kind == GateKind::kGeglu) {
        body([&](float gate, float up) { return gated<GateKind::kGeglu>(function, gate, up); });
    } else if (function.kind == GateKind::kGegluTanh) {
        body([&](float gate, float up) { return gated<GateKind::kGegluTanh>(function, gate, up); });
    } else if (function.kind == GateKind::kSitu) {
        body([&](float gate, float up) { return gated<GateKind::kSitu>(function, gate, up); });
    } else {
        body([&](float gate, float up) { return gated<GateKind::kRelu2>(function, gate, up); });
    }
}

}  // namespace gemmsmith
