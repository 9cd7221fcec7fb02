// A kernel that has no configuration, takes a StepParams and runs a grid-stride loop.
#pragma once

#include <algorithm>

#include "backends/generic/kernels.h"
#include "kernels/generic/scales/prepacked_params.h"
#include "launch/entry_point.h"

namespace gemmsmith::generic {

struct StepKernel {
    const char* name;
    const char* header;    // in kernels/generic/
    const char* function;  // in namespace generic
    const char* step;      // the argument of StepParams
    int threads;
    int ctas_per_sm;

    bool operator==(const StepKernel&) const = default;
};

inline jit::KernelSource source_of(const StepKernel& kernel) {
    return launch::write_source({.name = kernel.name,
                                 .header = concat("kernels/generic/", kernel.header),
                                 .function = concat("generic::", kernel.function),
                                 .params = concat("StepParams<", kernel.step, ">"),
                                 .threads = kernel.threads,
                                 .ctas_per_sm = kernel.ctas_per_sm});
}

struct StepLaunch {
    StepKernel kernel;
    i64 useful_threads;  // more would find no work
    bool pdl_trigger_early = false;

    // `most_ctas` is one wave: kernel.ctas_per_sm on each SM, or one on each under an SM limit.
    [[nodiscard]] cuda::LaunchShape shape(int most_ctas, bool pdl) const {
        const int ctas = static_cast<int>(std::min<i64>(ceil_div(useful_threads, kernel.threads), most_ctas));
        return {.ctas = ctas, .threads = kernel.threads, .dependent = pdl};
    }
};

template <typename Step>
void launch_step(const StepLaunch& what, const Step& step, const launch::GpuCall& call) {
    const launch::LoopingGrid grid = call.looping_grid(what.kernel.ctas_per_sm);
    call.launch(what.kernel, what.shape(grid.ctas, settings.pdl),
                StepParams<Step>{step, grid.pdl_trigger, grid.pdl_trigger && what.pdl_trigger_early});
}

// The conversions that a GEMM's plan may launch. These read only the step's sizes.
StepLaunch launch_of(const ScaleConversion& from_bytes);
StepLaunch launch_of(const Unpacking& step);
StepLaunch launch_of(const Fp4Expansion& step);
StepLaunch launch_of(const WeightUnpacking& step);

}  // namespace gemmsmith::generic
