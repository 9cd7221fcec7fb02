#include "backends/generic/preparation.h"

#include <algorithm>

#include "launch/grid.h"

namespace gemmsmith::plan {
namespace {

cuda::LaunchShape helper_launch(std::int64_t wanted_blocks, int threads, const Request& request, const Gpu& gpu) {
    constexpr int kCtasPerSm = 8;
    return {.blocks =
                static_cast<int>(std::min<std::int64_t>(wanted_blocks, resident_clusters(1, kCtasPerSm, request, gpu))),
            .threads = threads,
            .dependent = request.pdl};
}

std::optional<RepackStep> repack_step(Access access, int matrices, int rows, auto& plan, const Gpu& gpu) {
    if (access == Access::kDirect || access == Access::kTransposed) {
        return std::nullopt;
    }
    const Request& request = plan.request;
    const std::int64_t k =
        groups_k(request.grouping) ? std::int64_t{request.k_group_blocks} * request.a_scale_k : request.k;
    RepackStep step{.config = {.element_bytes = bytes_of(request.a), .transposes = access == Access::kRepackTransposed},
                    .workspace_offset = plan.workspace_bytes,
                    .row_bytes = round_up(k * bytes_of(request.a), 32),
                    .matrices = matrices};
    const i64 tiles = step.config.transposes ? step.config.tiles(request.k, rows) : step.config.tiles(rows, request.k);
    step.launch = helper_launch(matrices * tiles, RepackConfig::kThreads, request, gpu);
    // A broadcast operand may stand for more bytes than a size can count. The allocator then refuses this many.
    constexpr double kTooMany = 0x1p60;
    const double bytes = std::min(kTooMany, static_cast<double>(step.row_bytes) * rows * matrices);
    plan.workspace_bytes += round_up(static_cast<std::size_t>(bytes), 256);
    return step;
}

void add_steps(auto& plan, const Gpu& gpu) {
    const Request& request = plan.request;
    if (groups_k(request.grouping)) {
        plan.k_table =
            helper_launch(ceil_div(request.groups, KTableParams::kWarps), 32 * KTableParams::kWarps, request, gpu);
        plan.workspace_bytes = round_up(request.groups * sizeof(KGroup), 256);
    }
    plan.repack_a = repack_step(request.a_access, a_matrices(request.grouping, request.groups), request.m, plan, gpu);
    if (request.grouping != Grouping::kSymmetric) {
        plan.repack_b =
            repack_step(request.b_access, b_matrices(request.grouping, request.groups), request.n, plan, gpu);
    }
}

}  // namespace

void add_preparation(Plan& plan, const Gpu& gpu) {
    add_steps(plan, gpu);
}

void add_preparation(PortablePlan& plan, const Gpu& gpu) {
    add_steps(plan, gpu);
}

}  // namespace gemmsmith::plan
