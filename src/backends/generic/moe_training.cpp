// The small kernels of an MoE layer in training.
#include <algorithm>

#include "backends/generic/step_kernel.h"

namespace gemmsmith::generic {
namespace {

constexpr StepKernel kCount{"moe_count_slots", "moe_training/sort.cuh", "moe::count_slots",
                            "SlotSorting",     kRouteThreads,           1};
constexpr StepKernel kPlace{"moe_place_slots", "moe_training/sort.cuh", "moe::place_slots",
                            "SlotSorting",     kRouteThreads,           1};
constexpr StepKernel kScatter{
    "moe_scatter_tokens", "moe_training/quantize.cuh", "moe::scatter_tokens", "SlotQuantization", kMoeThreads, 4};

// A kernel whose CTAs take the tiles of a SlotTiling.
struct TileKernel {
    StepKernel kernel;
    int shared_bytes = 0;  // dynamic

    bool operator==(const TileKernel&) const = default;
};

constexpr TileKernel quantizer(const char* name, const char* function, int ctas_per_sm) {
    return {{name, "moe_training/quantize.cuh", function, "SlotQuantization", kSlotTileThreads, ctas_per_sm}};
}

constexpr TileKernel swiglu(const char* name, const char* function) {
    return {{name, "moe_training/swiglu.cuh", function, "SwigluBackward", kSlotTileThreads, 2},
            SwigluBackward::kSharedBytes};
}

constexpr TileKernel kQuantize = quantizer("moe_quantize_slots", "moe::quantize_slots<true>", 4);
constexpr TileKernel kQuantizeStrided = quantizer("moe_quantize_slots_strided", "moe::quantize_slots<false>", 2);
constexpr TileKernel kSwiglu = swiglu("moe_swiglu_backward", "moe::swiglu_backward<true>");
constexpr TileKernel kSwigluStrided = swiglu("moe_swiglu_backward_strided", "moe::swiglu_backward<false>");

jit::KernelSource source_of(const TileKernel& what) {
    jit::KernelSource source = generic::source_of(what.kernel);
    source.has_dynamic_shared_memory = what.shared_bytes > 0;
    source.needs_l1 = what.shared_bytes == 0;
    return source;
}

// Without an SM limit each tile has its own CTA, and the hardware balances them. On an H200 that is up to 23% faster
// than one wave.
template <typename Step>
void launch_tiles(const TileKernel& what, const Step& step, const launch::GpuCall& call) {
    const launch::LoopingGrid grid = call.looping_grid(what.kernel.ctas_per_sm);
    const int tiles = step.tiling.down * step.tiling.across();
    const int ctas = grid.pdl_trigger ? tiles : std::min(tiles, grid.ctas);
    call.launch(
        what, {.ctas = ctas, .threads = kSlotTileThreads, .shared_bytes = what.shared_bytes, .dependent = settings.pdl},
        StepParams<Step>{step, grid.pdl_trigger});
}

}  // namespace

void run(const SlotSorting& step, const launch::GpuCall& call) {
    for (const StepKernel& kernel : {kCount, kPlace}) {
        launch_step({kernel, i64{step.chunks()} * kRouteThreads}, step, call);
    }
}

void run(const SlotQuantization& step, const launch::GpuCall& call) {
    const int columns = step.tiling.columns;
    if (step.top_k > 1 && step.target.transposed.codes.data == nullptr && columns % kLaneColumns == 0) {
        launch_step({kScatter, i64{32} * step.tokens * ceil_div(columns, kWarpColumns)}, step, call);
        return;
    }
    const bool vectors = columns % kQuantizeRun == 0 && step.source.has_vectors;
    launch_tiles(vectors ? kQuantize : kQuantizeStrided, step, call);
}

void run(const SwigluBackward& step, const launch::GpuCall& call) {
    const bool stores_vectors = step.unquantized_gradient.data == nullptr || step.unquantized_gradient.has_vectors;
    const bool vectors =
        step.tiling.columns % kQuantizeRun == 0 && step.gate_up.has_vectors && step.dh.has_vectors && stores_vectors;
    launch_tiles(vectors ? kSwiglu : kSwigluStrided, step, call);
}

std::vector<jit::KernelSource> moe_training_sources() {
    return {source_of(kCount), source_of(kPlace), source_of(kScatter), source_of(kQuantize), source_of(kSwiglu)};
}

}  // namespace gemmsmith::generic
