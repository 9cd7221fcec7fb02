// Quantises in blocks along a row, after SwiGLU if asked. Sixteen lanes hold 128 columns of a row in each step, and
// find its magnitude by shuffles. Lane i of them then works out the scale of step i, so that the divisions run side by
// side. With few registers and no shared memory, a block fits beside the products before and after it.
#pragma once

#include "kernels/generic/quantize/runs.cuh"

namespace gemmsmith::generic {

template <const QuantizeConfig& config>
DEVICE_INLINE void quantize_row_tile(const QuantizeParams& params, const TilePlace& place) {
    constexpr int kLanesAcross = kQuantizeTile / kQuantizeRun;
    constexpr int kLanesPerBlock = config.block / kQuantizeRun;
    constexpr int kRowsPerStep = config.threads() / kLanesAcross;
    constexpr int kSteps = config.tile_rows() / kRowsPerStep;
    static_assert(kSteps <= kLanesPerBlock);
    const QuantizeJob& job = params.job;
    const int first_row = place.down * config.tile_rows() + static_cast<int>(threadIdx.x / kLanesAcross);
    const int column = place.across * kQuantizeTile + static_cast<int>(threadIdx.x % kLanesAcross) * kQuantizeRun;
    const int own_step = static_cast<int>(threadIdx.x % kLanesPerBlock);
    const auto count_at = [&](int step) {
        return first_row + step * kRowsPerStep < job.rows ? job.columns - column : 0;
    };
    const i64 stride = config.vectors ? bytes_of(config.type) : job.source.column_stride;
    const u8* from = job.source.at(place.matrix, first_row, 0) + column * stride;
    u8* to = job.plain.codes.at(place.matrix, first_row, 0) + column;
    // This also keeps ptxas from putting off the arithmetic above until after the wait.
    if (config.short_tiles && count_at(0) > 0) {
        ptx::prefetch_line(from);
    }
    ptx::pdl_wait_then_trigger(params.pdl_trigger);

    Run<config.type> runs[kSteps];
    Run<config.type> ups[kSteps];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
        runs[step].template load<config.vectors>(from, stride, count_at(step));
        if constexpr (config.swiglu) {
            ups[step].template load<config.vectors>(from + job.columns * stride, stride, count_at(step));
        }
        from += kRowsPerStep * job.source.row_stride;
    }

    float values[kSteps][kQuantizeRun];
    float own_magnitude = 0;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
        for (int i = 0; i < kQuantizeRun; ++i) {
            values[step][i] =
                config.swiglu ? ptx::swiglu(runs[step][i], ups[step][i], job.swiglu_limit) : runs[step][i];
        }
        const float magnitude = ptx::block_magnitude<kLanesPerBlock>(values[step]);
        own_magnitude = step == 0 || step == own_step ? magnitude : own_magnitude;
    }
    const float scale = block_scale(own_magnitude, job.ue8m0);
    const float own_factor = 1 / scale;

#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
        const float factor = kSteps == 1 ? own_factor : __shfl_sync(kAllLanes, own_factor, step, kLanesPerBlock);
        store_codes<config.vectors>(to, encode_run([&](int i) { return values[step][i] * factor; }), count_at(step));
        to += kRowsPerStep * job.plain.codes.row_stride;
    }
    const int row = first_row + own_step * kRowsPerStep;
    const int block = static_cast<int>(static_cast<u32>(column) / config.block);
    if (own_step < kSteps && row < job.rows && block * config.block < job.columns) {
        job.store_row_scale(place.matrix, row, block, scale);
    }
}

template <const QuantizeConfig& config>
DEVICE_INLINE void quantize_rows(const QuantizeParams& params) {
    if (params.pdl_trigger_early) {
        ptx::launch_dependents();
    }
#pragma unroll 1
    for (u32 index = blockIdx.x; index < params.tiles; index += gridDim.x) {
        quantize_row_tile<config>(params, place_of_tile(params, index));
    }
}

}  // namespace gemmsmith::generic
