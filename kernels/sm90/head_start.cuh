// Uses the time in which the previous kernel ends to bring this block's first operands into L2.
#pragma once

#include "kernels/ptx/memory.cuh"
#include "kernels/ptx/tma.cuh"
#include "kernels/sm90/pipeline.cuh"

namespace gemmsmith::sm90 {

template <GemmConfig config>
DEVICE_INLINE void prefetch_operands(const GemmParams& params) {
    const HeadStart& head_start = params.head_start;
    const ptx::Barrier started = barrier_at(control_of(params).started);
    const int lane = lane_index();
    DenseSchedule schedule(params.schedule, ptx::cluster_index(), ptx::cluster_rank());
    Tile tile = schedule.next();
    if (tile.rows == 0 || tile.column >= params.schedule.n) {
        return;
    }

    if (config.scaled() && (head_start.extras & 1)) {
        if (lane < tile.blocks) {
            const i64 block = tile.first_block + lane;
            const ScaleParams& a = params.a_scales;
            const ScaleParams& b = params.b_scales;
            ptx::prefetch_line(b.data + tile.column / (config.b_row_scales ? 1 : kScaleRows) * b.row_stride +
                               block * b.block_stride);
            if (tile.column == 0) {
#pragma unroll 1
                for (int row = 0; row < tile.rows; row += 8) {
                    ptx::prefetch_line(a.data + (tile.row + row) * a.row_stride + block * a.block_stride);
                }
            }
        }
    }
    if ((head_start.extras & 2) && lane == 0) {
        ptx::prefetch_line(params.output.d + tile.row * params.output.d_stride + tile.column * bytes_of(config.d));
    }
    if (!config.a_transposed && (head_start.extras & 4) && tile.column == 0 && ptx::elect_one()) {
#pragma unroll 1
        for (int block = 0; block < smaller(tile.blocks, 8); ++block) {
            ptx::prefetch_box(params.a, {(tile.first_block + block) * config.block_elements(), tile.row, 0});
        }
    }

    int block = 0;
#pragma unroll 1
    for (int count = 0; !config.b_transposed && count < head_start.prefetch_blocks && tile.blocks > 0; ++count) {
        if (!(head_start.extras & 8) && __any_sync(kAllLanes, started.test(0))) {
            return;
        }
        if (count >= head_start.preload_blocks && tile.row == 0) {
            const u32 begin = ptx::cycles();
            if (ptx::elect_one()) {
                ptx::prefetch_box(params.b, {(tile.first_block + block) * config.block_elements(), tile.column, 0});
            }
            while (ptx::cycles() - begin < head_start.prefetch_interval) {
            }
        }
        if (++block == tile.blocks) {
            block = 0;
            tile = schedule.next();
        }
    }
}

}  // namespace gemmsmith::sm90
