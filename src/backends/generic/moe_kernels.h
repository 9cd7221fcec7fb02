// The small kernels of an expert layer, and when one of them becomes the epilogue of a product.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "backends/sm90/plan.h"
#include "jit/jit.h"

namespace gemmsmith::plan {

struct MoeConfig {
    enum class Job : std::uint8_t { kRoute, kGather, kSpreadScales, kActivate, kCombine, kCombineFloats };
    Job job;

    bool operator==(const MoeConfig&) const = default;
};

struct MoeCtas {
    int threads;
    int per_sm;  // that its registers leave room for
};

jit::KernelSource source_of(const MoeConfig& config);
MoeCtas blocks_of(const MoeConfig& config);

// All of them, for the warm-up.
std::vector<jit::KernelSource> moe_kernel_sources();

// Whether Hopper has a kernel for this product of gate and up that ends in SwiGLU.
bool can_end_in_swiglu(const Request& request);

// The best plan with such a kernel, unless a plain product and moe_swiglu should be faster.
std::optional<Plan> plan_swiglu(const Request& request, const Gpu& gpu, bool interleaved);

std::vector<GemmConfig> swiglu_catalogue();

}  // namespace gemmsmith::plan
