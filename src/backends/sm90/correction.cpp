#include "backends/sm90/correction.h"

#include <algorithm>
#include <cmath>

#include "backends/sm90/correction_weights.h"

namespace gemmsmith::sm90 {
namespace {

// Whether the sweeps cover this mainloop and schedule, in any layout and with any epilogue.
bool is_swept(const GemmPlan& plan, const Gpu& gpu) {
    const GemmConfig& config = plan.config;
    return config.b_row_scales() == (config.epilogue.d == DType::kFP32) && config.schedule != Schedule::kSymmetric &&
           config.schedule != Schedule::kSummed && plan.request.k > 0 && plan.request.usable_sms(gpu.sms) == gpu.sms;
}

double flag(bool holds) {
    return holds ? 1 : 0;
}

// Held within the range that the sweeps cover.
double log_within(double value, double least, double most) {
    return std::log(std::clamp(value, least, most));
}

double squash(double value) {
    return value / (1 + std::abs(value));
}

}  // namespace

Features features_of(const GemmPlan& plan, const Gpu& gpu, const Workload& work, const Estimate& uncorrected) {
    const launch::Request& request = plan.request;
    const Tiling& tiling = plan.config.tiling;
    const double time = uncorrected.total();
    const bool indexed = request.grouping == Grouping::kRowIndices;
    return std::to_array<double>({
        // The estimate.
        log_within(time, 2, 3000),
        uncorrected.fixed / time,
        uncorrected.sm / time,
        uncorrected.latency / time,
        uncorrected.memory / time,
        uncorrected.l2 / time,
        uncorrected.power / time,
        // The kind of GEMM and of GPU.
        flag(!plan.config.scaled()),
        flag(plan.config.fp4()),
        flag(plan.config.b.has_row_scales()),
        flag(indexed),
        flag(groups_rows(request.grouping) && !indexed),
        flag(groups_k(request.grouping)),
        flag(is_batch(request.grouping)),
        log_within(request.groups, 1, 256),
        log_within(gpu.memory_bytes_per_us / 1e6, 3.3, 4.9),
        // The plan.
        flag(tiling.swap_ab()),
        std::log(tiling.m()),
        std::log(tiling.n()),
        1.0 * tiling.warpgroups,
        flag(tiling.subtiles() > 1),
        flag(tiling.partials > 1),
        flag(tiling.overlaps_epilogue),
        flag(tiling.rotated),
        flag(tiling.max_ctas_per_sm > 1),
        flag(plan.choice.ctas_per_sm > 1),
        std::log(plan.choice.split_k),
        work.multicast_a,
        work.multicast_b,
        1.0 / plan.layout.buffering.stages,
        flag(plan.prefetch_fills_gap),
        flag(plan.b_policy == CachePolicy::kEvictFirst),
        // How the plan fits the GEMM.
        log_within(1.0 * request.mean_rows() / tiling.m(), 1.0 / 128, 128),
        log_within(1.0 * request.n / tiling.n(), 1, 1024),
        log_within(work.k_blocks, 1, 512),
        1 / work.tiles_per_cta,
        work.stored_rows / tiling.m(),
        work.busy_warpgroups / tiling.warpgroups,
        std::min(1.0, work.tiles / gpu.sms),
        work.tiles / gpu.sms / work.tiles_on_sm,
        work.written_bytes / (work.written_bytes + work.read_bytes),
        work.refetched_bytes / work.read_bytes,
        work.missed_bytes / work.read_bytes,
        std::min(1.0, plan.layout.buffering.stages / work.k_blocks),
    });
}

double correction(const GemmPlan& plan, const Gpu& gpu, const Workload& work, const Estimate& uncorrected) {
    if (!is_swept(plan, gpu)) {
        return 1;
    }
    const Features features = features_of(plan, gpu, work, uncorrected);
    Units units = kFittedWeights.biases;
    for (int feature = 0; feature < kFeatureCount; ++feature) {
        const auto value = static_cast<float>(features.at(feature));
        for (int unit = 0; unit < kUnitCount; ++unit) {
            units.at(unit) += value * kFittedWeights.inputs.at(feature).at(unit);
        }
    }
    double sum = 0;
    for (int unit = 0; unit < kUnitCount; ++unit) {
        sum += squash(units.at(unit)) * kFittedWeights.outputs.at(unit);
    }
    return std::exp(kMostCorrection * squash(sum));
}

}  // namespace gemmsmith::sm90
