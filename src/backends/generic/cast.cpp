// The kernels that cast a GEMM's result.
#include "backends/generic/step_kernel.h"

namespace gemmsmith::generic {
namespace {

constexpr StepKernel kToFp8{"cast_to_fp8", "cast/cast.cuh", "cast_to_fp8", "Fp8Cast", kCastThreads, 4};
constexpr StepKernel kStochastic{"cast_stochastically", "cast/cast.cuh", "round_stochastically",
                                 "StochasticRounding",  kCastThreads,    4};

}  // namespace

void run(const Fp8Cast& step, const launch::GpuCall& call) {
    launch_step({kToFp8, 32 * step.place.chunks()}, step, call);
}

void run(const StochasticRounding& step, const launch::GpuCall& call) {
    launch_step({kStochastic, 32 * step.place.chunks()}, step, call);
}

std::vector<jit::KernelSource> cast_sources() {
    return {source_of(kToFp8), source_of(kStochastic)};
}

}  // namespace gemmsmith::generic
