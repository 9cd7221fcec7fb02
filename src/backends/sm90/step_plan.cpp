#include "backends/sm90/step_plan.h"

#include "backends/sm90/tilings.h"

namespace gemmsmith::sm90 {
namespace {

constexpr TilingBuilder with_partials(const TilingBuilder& tiling, int partials, int unroll = 1) {
    return tiling.with(&Tiling::partials, partials).with(&Tiling::unroll, unroll);
}

// clang-format off
constexpr auto kBlockTilings = std::to_array<Tiling>({
    with_partials(swap_ab(16, 64), 8, 2).ctas_per_sm(2), with_partials(swap_ab(32, 64), 4, 2).ctas_per_sm(2),
    with_partials(wide(64, 64), 2, 2).ctas_per_sm(2), with_partials(wide(128, 64), 2, 2), with_partials(wide(128, 96), 2, 2), wide(192, 96),
});
constexpr auto kFp4StepTilings = std::to_array<Tiling>({
    with_partials(swap_ab(16, 64), 4).ctas_per_sm(2), with_partials(swap_ab(64, 128), 2), swap_ab(128, 128),
});
constexpr auto kWidenedTilings = std::to_array<Tiling>({
    wide(128, 128), wide(192, 192), wide(128, 192).overlap_epilogue(), wide(128, 256).overlap_epilogue(),
});
constexpr auto kGuardedTilings = std::to_array<Tiling>({wide(128, 128), swap_ab(128, 128)});
// clang-format on

}  // namespace

std::span<const Tiling> step_tilings(const GemmConfig& variant) {
    if (variant.guarded) {
        return variant.scaled() ? std::span(kGuardedTilings).subspan(variant.fp4() ? 1 : 0, 1) : std::span<const Tiling>(kWidenedTilings);
    }
    return variant.fp4() ? std::span<const Tiling>(kFp4StepTilings) : kBlockTilings;
}

Estimate step_estimate(const GemmPlan& /*plan*/, const Gpu& /*gpu*/, const Workload& /*work*/, const Estimate& general) {
    return general;
}

}  // namespace gemmsmith::sm90
