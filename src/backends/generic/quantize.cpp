#include "backends/generic/quantize.h"

#include <algorithm>
#include <cstdint>
#include <limits>

#include "backends/generic/quantize_kernels.h"
#include "core/error.h"
#include "core/problems/gemm.h"
#include "core/settings.h"
#include "cuda/device.h"
#include "launch/gpu_state.h"
#include "launch/looping_grid.h"

namespace gemmsmith::engine {
namespace {

bool rows_are_aligned(const ByteMatrix& matrix, i64 bytes) {
    return (reinterpret_cast<std::intptr_t>(matrix.data) | matrix.group_stride | matrix.row_stride) % bytes == 0;
}

bool takes_vectors(const QuantizeJob& job) {
    return job.columns % kQuantizeRun == 0 && job.source.column_stride == bytes_of(job.config.type) &&
           rows_are_aligned(job.source, 16) && rows_are_aligned(job.plain.codes, kQuantizeRun);
}

// Many short matrices would leave most of each tile empty. Where only rows matter, they can often be read as one.
void join_matrices(QuantizeJob& job) {
    const std::array parts = {&job.source, &job.plain.codes, &job.plain.scales};
    const auto continues = [&](const ByteMatrix* part) {
        return job.rows == 1 || part->group_stride == job.rows * part->row_stride;
    };
    if (job.matrices == 1 || !job.config.stays_in_rows() || i64{job.matrices} * job.rows > kMaxExtent ||
        !std::ranges::all_of(parts, continues)) {
        return;
    }
    for (ByteMatrix* part : parts) {
        part->row_stride = part->group_stride / job.rows;
    }
    job.rows *= job.matrices;
    job.matrices = 1;
}

bool fits_one_wave_of_short_tiles(const QuantizeJob& job, int sms) {
    QuantizeConfig config = job.config;
    config.short_tiles = true;
    const i64 tiles = i64{job.matrices} * job.tiles_down(config.tile_rows()) * job.tiles_across();
    return tiles <= i64{sms} * config.max_ctas_per_sm();
}

}  // namespace

void quantize(const char* call, const QuantizeJob& job, int device, void* stream, bool pdl_trigger_early) try {
    QuantizeParams params{.job = job};
    join_matrices(params.job);
    QuantizeConfig& config = params.job.config;
    config.vectors = takes_vectors(params.job);
    const cuda::DeviceScope scope(device, stream);
    const LoopingGrid grid = looping_grid(scope, 1);
    config.short_tiles = config.stays_in_rows() && fits_one_wave_of_short_tiles(params.job, grid.blocks);
    const LoadedKernel& loaded = kernel_for(plan::QuantizeKernel{config}, device);
    params.tiles_across = params.job.tiles_across();
    params.tiles_down = params.job.tiles_down(config.tile_rows());
    params.tiles = params.tiles_across * params.tiles_down * params.job.matrices;
    params.pdl_trigger = grid.pdl_trigger;
    params.pdl_trigger_early = grid.pdl_trigger && pdl_trigger_early;
    // Without an SM limit each tile has its own block, and the hardware balances them.
    const int blocks =
        std::min(static_cast<int>(params.tiles), grid.pdl_trigger ? std::numeric_limits<int>::max() : grid.blocks);
    loaded.kernel.launch({.blocks = blocks, .threads = config.threads(), .dependent = settings.pdl}, &params, stream);
} catch (const Error& error) {
    fail(error.kind(), call, ": ", error.what());
}

void clear_tail(const char* call, TailClearing clearing, int device, void* stream) try {
    const cuda::DeviceScope scope(device, stream);
    const LoadedKernel& loaded = kernel_for(plan::TailKernel{}, device);
    const LoopingGrid grid = looping_grid(scope, 2);
    clearing.pdl_trigger = grid.pdl_trigger;
    loaded.kernel.launch(
        {.blocks = std::min(clearing.rows, grid.blocks), .threads = TailClearing::kThreads, .dependent = settings.pdl},
        &clearing, stream);
} catch (const Error& error) {
    fail(error.kind(), call, ": ", error.what());
}

}  // namespace gemmsmith::engine
