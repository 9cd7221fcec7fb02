// Quantises in blocks along a row, after SwiGLU if asked. Sixteen lanes hold 128 columns, and find a scale by shuffles.
// With few registers and no shared memory, a block fits beside the products before and after it.
#pragma once

#include "kernels/portable/quantize/runs.cuh"

namespace gemmsmith::portable {

template <QuantizeConfig config>
DEVICE_INLINE void quantize_row_tile(const QuantizeJob& job, const TilePlace& place) {
    constexpr int kLanesAcross = kQuantizeTile / kQuantizeRun;
    constexpr int kLanesPerBlock = config.block / kQuantizeRun;
    constexpr int kRowsPerStep = config.threads() / kLanesAcross;
    constexpr int kSteps = config.tile_rows() / kRowsPerStep;
    const int thread = static_cast<int>(threadIdx.x);
    const int tile_row = place.down * config.tile_rows();
    const int first_row = tile_row + thread / kLanesAcross;
    const int column = place.across * kQuantizeTile + thread % kLanesAcross * kQuantizeRun;
    const auto count_at = [&](int step) {
        return first_row + step * kRowsPerStep < job.rows ? job.columns - column : 0;
    };

    Run<config.type> runs[kSteps];
    Run<config.type> ups[kSteps];
    const i64 stride = config.vectors ? bytes_of(config.type) : job.source.column_stride;
    const u8* from = job.source.at(place.matrix, first_row, 0) + column * stride;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
        runs[step].template load<config.vectors>(from, stride, count_at(step));
        if constexpr (config.swiglu) {
            ups[step].template load<config.vectors>(from + job.columns * stride, stride, count_at(step));
        }
        from += kRowsPerStep * job.source.row_stride;
    }

    u8* to = job.straight.codes.at(place.matrix, first_row, 0) + column;
    float scales[kSteps] = {};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
        if (step > 0 && tile_row + step * kRowsPerStep >= job.rows) {
            break;
        }
        float values[kQuantizeRun];
#pragma unroll
        for (int i = 0; i < kQuantizeRun; ++i) {
            values[i] = config.swiglu ? ptx::swiglu(runs[step][i], ups[step][i], job.swiglu_limit) : runs[step][i];
        }
        u32 codes[2];
        scales[step] = ptx::quantize_block<kLanesPerBlock>(values, codes, job.ue8m0);
        store_codes<config.vectors>(to, {codes[0], codes[1]}, count_at(step));
        to += kRowsPerStep * job.straight.codes.row_stride;
    }

    // Lane i of a block stores the scale of step i, so that one instruction stores them all.
    static_assert(kSteps <= kLanesPerBlock);
    const int own_step = thread % kLanesPerBlock;
    float scale = scales[0];
#pragma unroll
    for (int step = 1; step < kSteps; ++step) {
        scale = step == own_step ? scales[step] : scale;
    }
    const int row = first_row + own_step * kRowsPerStep;
    const int block = column / config.block;
    if (own_step < kSteps && row < job.rows && block * config.block < job.columns) {
        job.store_row_scale(place.matrix, row, block, scale);
    }
}

template <QuantizeConfig config>
DEVICE_INLINE void quantize_rows(const QuantizeParams& params) {
    if (params.invites_early) {
        ptx::invite_next_kernel();
    }
    TilePlace place = place_of_tile(params, blockIdx.x);
    ptx::follow_previous_kernel(params.invites_next);
    for (u32 next = blockIdx.x + gridDim.x;; next += gridDim.x) {
        quantize_row_tile<config>(params.job, place);
        if (next >= params.tiles) {
            return;
        }
        place = place_of_tile(params, next);
    }
}

}  // namespace gemmsmith::portable
