#include "backends/generic/moe.h"

#include <algorithm>

#include "backends/generic/moe_kernels.h"
#include "core/error.h"
#include "launch/gpu_state.h"
#include "launch/looping_grid.h"

namespace gemmsmith::engine {
namespace {

using Job = plan::MoeConfig::Job;

struct Target {
    const char* call;
    int device;
    void* stream;
};

i64 stretches(int rows, int columns) {
    return i64{rows} * ceil_div(columns, kWarpColumns);
}

template <typename Step>
void launch(const Target& target, Job job, const Step& step, i64 warps) try {
    const cuda::DeviceScope scope(target.device, target.stream);
    const LoadedKernel& loaded = kernel_for(plan::MoeConfig{job}, target.device);
    const auto [threads, per_sm] = plan::blocks_of({job});
    const LoopingGrid grid = looping_grid(scope, per_sm);
    const int blocks = static_cast<int>(std::min<i64>(ceil_div(warps, threads / 32), grid.blocks));
    const MoeParams<Step> params{step, grid.pdl_trigger};
    loaded.kernel.launch({.blocks = blocks, .threads = threads, .dependent = settings.pdl}, &params, target.stream);
} catch (const Error& error) {
    fail(error.kind(), target.call, ": ", error.what());
}

}  // namespace

void run_moe_step(const char* call, const Gather& step, int device, void* stream) {
    const Target target{call, device, stream};
    launch(target, Job::kRoute, step.routing, 1);
    launch(target, Job::kGather, step, stretches(step.routing.tokens, step.tokens.columns));
}

void run_moe_step(const char* call, const ScaleSpreading& step, int device, void* stream) {
    launch({call, device, stream}, Job::kSpreadScales, step, stretches(step.lines(), step.rows));
}

void run_moe_step(const char* call, const Activation& step, int device, void* stream) {
    launch({call, device, stream}, Job::kActivate, step, stretches(step.most_rows, step.gating.h.columns));
}

void run_moe_step(const char* call, const Combination& step, int device, void* stream) {
    const Job job = step.rows > 0 && step.source.type == DType::kFP32 ? Job::kCombineFloats : Job::kCombine;
    launch({call, device, stream}, job, step, stretches(step.tokens, step.columns));
}

}  // namespace gemmsmith::engine
