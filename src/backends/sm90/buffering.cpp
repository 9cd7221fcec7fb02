#include "backends/sm90/buffering.h"

#include <algorithm>

namespace gemmsmith::plan {
namespace {

constexpr int kMaxStages = 24;
constexpr int kReservedSharedBytes = 1024;  // that the driver keeps for each resident block

}  // namespace

std::optional<SharedLayout> layout_for(const GemmConfig& config, const ScheduleShape& shape, const Gpu& gpu) {
    // Leave room for the next kernel's blocks, unless they find empty SMs.
    const int sharers =
        2 * shape.clusters <= gpu.cluster_capacity.at(shape.cluster_size()) ? 1 : config.tiling.max_ctas_per_sm;
    const int budget = (gpu.shared_bytes_per_cta + kReservedSharedBytes) / sharers - kReservedSharedBytes;
    const bool one_tile = shape.grouping == Grouping::kNone && shape.cluster_tiles == static_cast<u32>(shape.clusters);
    const int useful = one_tile ? std::clamp(ceil_div(shape.k_blocks, shape.split_k), 2, kMaxStages) : kMaxStages;
    const auto deepest = [&](Buffering buffering) {
        buffering.stages = std::min(useful, budget / StageLayout(config).tile_bytes);
        while (buffering.stages > 0 && lay_out(config, buffering, shape.split_k).bytes > budget) {
            --buffering.stages;
        }
        return buffering;
    };
    Buffering buffering = deepest({.store_buffers = config.least_store_buffers()});
    if (shape.split_k > 1) {
        const Buffering overlaid = deepest({.reduction_aliases_tiles = true});
        // The round of signals costs less than a stage when there are few.
        if (buffering.stages < std::min(overlaid.stages, std::max(overlaid.stages - 1, 6))) {
            buffering = overlaid;
        }
    }
    while (!config.tiling.swap_ab() && buffering.store_buffers < 4) {
        Buffering more = buffering;
        more.store_buffers *= 2;
        if (lay_out(config, more, shape.split_k).bytes > budget) {
            break;
        }
        buffering = more;
    }
    if (buffering.stages < 2) {
        return std::nullopt;
    }
    return lay_out(config, buffering, shape.split_k);
}

}  // namespace gemmsmith::plan
