#include "backends/generic/preparation.h"

#include <algorithm>

#include "launch/planning.h"

namespace gemmsmith::generic {

Preparation preparation_for(const launch::Request& request, const Gpu& gpu) {
    using launch::Access;
    constexpr int kCtasPerSm = 8;
    Preparation steps;
    const auto repack_step = [&](Access access, int matrices, int rows) -> std::optional<RepackStep> {
        if (access == Access::kDirect || access == Access::kTransposed) {
            return std::nullopt;
        }
        const std::int64_t k =
            groups_k(request.grouping) ? std::int64_t{request.k_group_blocks} * request.a.block_k : request.k;
        const RepackConfig config{.element_bytes = bytes_of(request.a.element),
                                  .transposes = access == Access::kRepackTransposed};
        const i64 tiles = config.transposes ? config.tiles(request.k, rows) : config.tiles(rows, request.k);
        const RepackStep step{
            .config = config,
            .launch = launch::looping_shape(matrices * tiles, RepackConfig::kThreads, kCtasPerSm, request, gpu),
            .workspace_offset = steps.workspace_bytes,
            .row_bytes = round_up(k * config.element_bytes, 32),
            .matrices = matrices};
        // A broadcast operand may stand for more bytes than a size can count. The allocator then refuses this many.
        constexpr double kTooMany = 0x1p60;
        const double bytes = std::min(kTooMany, static_cast<double>(step.row_bytes) * rows * matrices);
        steps.workspace_bytes += round_up(static_cast<std::size_t>(bytes), launch::kWorkspaceAlignment);
        return step;
    };

    if (groups_k(request.grouping)) {
        constexpr int kWarps = KTableParams::kWarps;  // each writes one group's entry at a time
        steps.k_table = launch::looping_shape(ceil_div(request.groups, kWarps), 32 * kWarps, kCtasPerSm, request, gpu);
        steps.workspace_bytes = round_up(request.groups * sizeof(KGroup), launch::kWorkspaceAlignment);
    }
    steps.repack_a = repack_step(request.a_access, launch::a_matrices(request.grouping, request.groups), request.m);
    if (request.grouping != Grouping::kSymmetric) {
        steps.repack_b = repack_step(request.b_access, launch::b_matrices(request.grouping, request.groups), request.n);
    }
    return steps;
}

}  // namespace gemmsmith::generic
