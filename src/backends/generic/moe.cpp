// The small kernels of an MoE layer.
#include "backends/generic/step_kernel.h"

namespace gemmsmith::generic {
namespace {

constexpr StepKernel kRoute{"moe_route", "moe/gather.cuh", "moe::route", "Routing", kRouteThreads, 1};
constexpr StepKernel kGather{"moe_gather", "moe/gather.cuh", "moe::gather", "Gather", kMoeThreads, 4};
constexpr StepKernel kSpread{"moe_spread_scales", "moe/activate.cuh", "moe::spread_scales",
                             "ScaleSpreading",    kMoeThreads,        4};
constexpr StepKernel kActivate{"activate", "moe/activate.cuh", "moe::activate<false>", "GatingStep", kMoeThreads, 4};
constexpr StepKernel kActivateGeneral{"activate_general", "moe/activate.cuh", "moe::activate<true>",
                                      "GatingStep",       kMoeThreads,        3};
constexpr StepKernel kCombine{"moe_combine", "moe/combine.cuh", "moe::combine<DType::kBF16>",
                              "Combination", kMoeThreads,       4};
constexpr StepKernel kCombineFloats{"moe_combine_f32", "moe/combine.cuh", "moe::combine<DType::kFP32>",
                                    "Combination",     kMoeThreads,       4};
constexpr StepKernel kCombineBiased{"moe_combine_bias", "moe/combine.cuh", "moe::combine<DType::kBF16, true>",
                                    "Combination",      kMoeThreads,       3};

// A warp for each chunk of each row.
i64 chunk_threads(int rows, int columns, int chunk_columns = kWarpColumns) {
    return i64{32} * rows * ceil_div(columns, chunk_columns);
}

}  // namespace

void run(const Gather& step, const launch::GpuCall& call) {
    launch_step({kRoute, kRouteThreads}, step.routing, call);
    launch_step({kGather, chunk_threads(step.routing.tokens, step.tokens.columns)}, step, call);
}

void run(const ScaleSpreading& step, const launch::GpuCall& call) {
    launch_step({kSpread, chunk_threads(step.lines(), step.rows)}, step, call);
}

void run(const GatingStep& step, const launch::GpuCall& call) {
    const bool is_dense = step.routed.ends == nullptr;  // an expert layer gains nothing by an early trigger
    const bool is_general = step.bias.data != nullptr || step.interleaved_run == 1;
    launch_step({is_general ? kActivateGeneral : kActivate, chunk_threads(step.most_rows, step.h.columns), is_dense},
                step, call);
}

void run(const Combination& step, const launch::GpuCall& call) {
    const bool reads_floats = step.rows > 0 && step.source.type == DType::kFP32;
    const StepKernel& of_bf16 = step.bias.data != nullptr ? kCombineBiased : kCombine;
    const i64 threads =
        chunk_threads(step.tokens, step.columns, combined_columns(reads_floats ? DType::kFP32 : DType::kBF16));
    launch_step({reads_floats ? kCombineFloats : of_bf16, threads}, step, call);
}

std::vector<jit::KernelSource> moe_sources() {
    return {source_of(kRoute),           source_of(kGather),  source_of(kSpread),        source_of(kActivate),
            source_of(kActivateGeneral), source_of(kCombine), source_of(kCombineFloats), source_of(kCombineBiased)};
}

}  // namespace gemmsmith::generic
