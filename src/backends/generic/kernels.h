// The small kernels that every GPU shares. Each run() queues a step that has elements to write.
#pragma once

#include <vector>

#include "core/problems/prenorm.h"
#include "jit/jit.h"
#include "kernels/generic/cast/params.h"
#include "kernels/generic/moe/params.h"
#include "kernels/generic/moe_training/params.h"
#include "kernels/generic/quantize/params.h"
#include "kernels/generic/scales/params.h"
#include "launch/launch.h"

namespace gemmsmith::generic {

void run(Quantization step, const launch::GpuCall& call);  // chooses the config's `vectors` and `short_tiles` itself
void run(const Dequantization& step, const launch::GpuCall& call);
void run(const TailClearing& step, const launch::GpuCall& call);

void run(const Fp8Cast& step, const launch::GpuCall& call);
void run(const StochasticRounding& step, const launch::GpuCall& call);

void run(const ScaleConversion& step, const launch::GpuCall& call);
void run(const GroupPacking& step, const launch::GpuCall& call);

void run(const Gather& step, const launch::GpuCall& call);
void run(const ScaleSpreading& step, const launch::GpuCall& call);
void run(const GatingStep& step, const launch::GpuCall& call);
void run(const Combination& step, const launch::GpuCall& call);

void run(const SlotSorting& step, const launch::GpuCall& call);
void run(const SlotQuantization& step, const launch::GpuCall& call);
void run(const SwigluBackward& step, const launch::GpuCall& call);

void run(const PrenormProblem& problem, const launch::GpuCall& call);

// The kernels that warm-up compiles: all of them, but only the usual forms of the quantiser.
std::vector<jit::KernelSource> scale_sources();
std::vector<jit::KernelSource> moe_sources();
std::vector<jit::KernelSource> moe_training_sources();
std::vector<jit::KernelSource> quantize_sources();
std::vector<jit::KernelSource> cast_sources();
std::vector<jit::KernelSource> prenorm_sources(bool has_clusters);

inline std::vector<jit::KernelSource> kernel_sources(bool has_clusters) {
    std::vector<jit::KernelSource> sources;
    for (const auto& part : {scale_sources(), moe_sources(), moe_training_sources(), quantize_sources(), cast_sources(),
                             prenorm_sources(has_clusters)}) {
        sources.insert(sources.end(), part.begin(), part.end());
    }
    return sources;
}

}  // namespace gemmsmith::generic
