// The quantiser's kernels.
#include <algorithm>
#include <array>
#include <cstdint>

#include "backends/generic/step_kernel.h"

namespace gemmsmith {

// In the config's namespace, where launch::kernel_for looks for it.
static jit::KernelSource source_of(const QuantizeConfig& config) {
    const char* family = config.stays_in_rows() ? "rows" : "tiles";
    jit::KernelSource source = launch::write_source(
        {.name = concat(config.swiglu ? "swiglu_" : "", "quantize_", config.is_fp4() ? "fp4_" : "", family),
         .header = concat("kernels/generic/quantize/", family, ".cuh"),
         .definitions = launch::define_config(config),
         .function = concat("generic::quantize_", family, "<kConfig>"),
         .params = "QuantizeParams",
         .threads = config.threads(),
         .ctas_per_sm = config.max_ctas_per_sm()});
    source.needs_l1 = !config.short_tiles;
    return source;
}

}  // namespace gemmsmith

namespace gemmsmith::generic {
namespace {

constexpr StepKernel kClearTail{"clear_tail_rows", "quantize/tail.cuh",    "clear_tail",
                                "TailClearing",    TailClearing::kThreads, 2};
constexpr StepKernel kDequantize{"dequantize_fp4", "quantize/dequantize.cuh", "dequantize",
                                 "Dequantization", Dequantization::kThreads,  4};

bool rows_are_aligned(const MatrixView& matrix, i64 bytes) {
    return (reinterpret_cast<std::intptr_t>(matrix.data) | matrix.group_stride | matrix.row_stride) % bytes == 0;
}

bool takes_vectors(const Quantization& step) {
    return step.columns % kQuantizeRun == 0 && step.source.column_stride == bytes_of(step.config.type) &&
           rows_are_aligned(step.source, 16) &&
           rows_are_aligned(step.plain.codes, kQuantizeRun / step.config.codes_per_byte());
}

// Many short matrices would leave most of each tile empty. Where only rows matter, they can often be read as one.
void join_matrices(Quantization& step) {
    const std::array parts = {&step.source, &step.plain.codes, &step.plain.scales};
    const auto continues = [&](const MatrixView* part) {
        return step.rows == 1 || part->group_stride == step.rows * part->row_stride;
    };
    if (step.matrices == 1 || !step.config.stays_in_rows() || i64{step.matrices} * step.rows > kMaxExtent ||
        !std::ranges::all_of(parts, continues)) {
        return;
    }
    for (MatrixView* part : parts) {
        part->row_stride = part->group_stride / step.rows;
    }
    step.rows *= step.matrices;
    step.matrices = 1;
}

bool fits_one_wave_of_short_tiles(const Quantization& step, int sms) {
    QuantizeConfig config = step.config;
    config.short_tiles = true;
    const i64 tiles = i64{step.matrices} * step.tiles_down(config.tile_rows()) * step.tiles_across();
    return tiles <= i64{sms} * config.max_ctas_per_sm();
}

}  // namespace

void run(Quantization step, const launch::GpuCall& call) {
    join_matrices(step);
    const launch::LoopingGrid grid = call.looping_grid(1);
    step.config.vectors = takes_vectors(step);
    step.config.short_tiles = step.config.stays_in_rows() && fits_one_wave_of_short_tiles(step, grid.ctas);
    step.pdl_trigger_early &= grid.pdl_trigger;
    const u32 across = step.tiles_across();
    const u32 down = step.tiles_down(step.config.tile_rows());
    const QuantizeParams params{step, across, down, across * down * step.matrices, grid.pdl_trigger};
    // Without an SM limit each tile has its own CTA, and the hardware balances them.
    const int tiles = static_cast<int>(params.tiles);
    const int ctas = grid.pdl_trigger ? tiles : std::min(tiles, grid.ctas);
    call.launch(step.config, {.ctas = ctas, .threads = step.config.threads(), .dependent = settings.pdl}, params);
}

void run(const Dequantization& step, const launch::GpuCall& call) {
    const launch::LoopingGrid grid = call.looping_grid(1);  // it loops only under an SM limit, like the quantiser
    const StepLaunch what{kDequantize, 32 * step.tiles()};
    call.launch(kDequantize, what.shape(grid.pdl_trigger ? kMaxExtent : grid.ctas, settings.pdl),
                StepParams<Dequantization>{step, grid.pdl_trigger});
}

void run(const TailClearing& step, const launch::GpuCall& call) {
    launch_step({kClearTail, i64{step.rows} * TailClearing::kThreads}, step, call);
}

std::vector<jit::KernelSource> quantize_sources() {
    using enum ScaleSpan;
    std::vector<jit::KernelSource> sources = {source_of(kClearTail), source_of(kDequantize)};
    for (QuantizeConfig config : std::initializer_list<QuantizeConfig>{
             {.plain = kAlongRow},
             {.type = DType::kFP16, .plain = kAlongRow},
             {.type = DType::kFP32, .plain = kAlongRow},
             {.plain = kAlongRow, .block = kMxScaleBlock},
             {.plain = kAlongRow, .block = kMxScaleBlock, .codes = DType::kE2M1},
             {.plain = kAlongRow, .swiglu = true},
             {.plain = kAlongRow, .transposed = kAlongColumn},
             {.plain = kAlongColumn},
             {.plain = kSquare},
             {.type = DType::kFP32, .plain = kSquare},
             {.transposed = kSquare},
         }) {
        config.vectors = true;
        sources.push_back(source_of(config));
        if (config.stays_in_rows()) {
            config.short_tiles = true;
            sources.push_back(source_of(config));
        }
    }
    return sources;
}

}  // namespace gemmsmith::generic
