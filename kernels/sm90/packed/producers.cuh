// The four producer warps. Each operand has a warp of its own, so b runs ahead by itself while a awaits the PDL wait.
#pragma once

#include "kernels/common/ue8m0.h"
#include "kernels/ptx/lanes.cuh"
#include "kernels/ptx/staging.cuh"
#include "kernels/ptx/tma.cuh"
#include "kernels/sm90/group_schedule.cuh"
#include "kernels/sm90/packed/pipeline.cuh"

namespace gemmsmith::sm90::packed {

// In a split tail wave, the two parts of a tile are the halves of its rows.
DEVICE_INLINE void queue_tiles(TileQueue& queue, const GemmParams& params, auto schedule) {
#pragma unroll 1
    for (bool exists = true; exists;) {
        Tile tile = schedule.next();
        const int half = params.schedule.tile_m / 2;
        if (tile.part == Part::kFirstSubtile) {
            tile.rows = smaller(tile.rows, half);
        } else if (tile.part == Part::kSecondSubtile) {
            tile.row += half;
            tile.rows -= half;
        }
        exists = tile.exists();
        if (!exists || tile.rows > 0) {
            queue.push(tile);
        }
    }
}

template <const Config& config>
DEVICE_INLINE void schedule_tiles(const GemmParams& params) {
    const ScheduleShape& shape = params.schedule;
    const int cluster = ptx::cluster_index();
    TileQueue queue(params);
    if constexpr (config.schedule == Schedule::kDense) {
        queue.push(params.first_wave.tile_of(shape, cluster, ptx::cluster_rank()));
        DenseSchedule<> schedule(shape, cluster, ptx::cluster_rank());
        schedule.next();
        queue_tiles(queue, params, schedule);
    } else {
        wait_for_layout(shape, params.group_layout, params.constant_layout);
        if (!config.epilogue.is_gated() && shape.grouping == Grouping::kRowIndices) {
            queue_tiles(queue, params,
                        RowIndexSchedule<WarpLanes>(shape, params.group_layout, cluster, ptx::cluster_rank()));
        } else {
            queue_tiles(queue, params, GroupWindowSchedule<>(shape, params.group_layout, cluster, ptx::cluster_rank()));
        }
    }
}

// The slabs of b that a tile multiplies. With Gate::kSwiglu they are two boxes: gate rows, and the matching up rows.
template <const Config& config>
class WeightTile {
public:
    DEVICE_INLINE WeightTile(const WeightParams& b, int column, int n, int group)
        : b_(b),
          slab_(column / kBoxes / prepacked::kSlabRows),
          to_up_(n / 2 / prepacked::kSlabRows),
          group_(group * b.group_step) {}

    DEVICE_INLINE void prefetch(int block, bool with_header) const {
#pragma unroll
        for (int box = 0; box < kBoxes; ++box) {
            if (with_header) {
                ptx::tma_prefetch(b_.scales, at(0, box));
            }
            ptx::tma_prefetch(b_.codes, at(block * kBlockWords, box), b_.policy);
            ptx::tma_prefetch(b_.scales, at((1 + block) * prepacked::kRecordBytes, box));
        }
    }

    DEVICE_INLINE void load(const StageRing<config>& ring, int block, bool with_header) const {
        constexpr int kRecords = config.tiling.slabs() * prepacked::kRecordBytes;
        constexpr int kCodes = config.tiling.slabs() * prepacked::kBlockBytes;
        const auto load = [&](int offset, const TensorMap& map, ptx::BoxOrigin origin, CachePolicy policy) {
            ptx::tma_load(ring.stage() + offset, map, origin, ring.full(), policy);
        };
#pragma unroll
        for (int box = 0; box < kBoxes; ++box) {
            load(kLayout.codes + box * kCodes / 2, b_.codes, at(block * kBlockWords, box), b_.policy);
            load(kLayout.records + box * kRecords / 2, b_.scales, at((1 + block) * prepacked::kRecordBytes, box),
                 CachePolicy::kNormal);
            if (with_header) {
                load(kLayout.headers + box * kRecords / 2, b_.scales, at(0, box), CachePolicy::kNormal);
            }
        }
        ring.full().arrive_expecting(kCodes + (with_header ? 2 : 1) * kRecords);
    }

private:
    static constexpr StageLayout kLayout{config};
    static constexpr int kBoxes = config.epilogue.gate == Gate::kSwiglu ? 2 : 1;
    static constexpr int kBlockWords = prepacked::kBlockBytes / 4;

    [[nodiscard]] DEVICE_INLINE ptx::BoxOrigin at(int x, int box) const {
        return {x, slab_ + box * to_up_, group_};
    }

    const WeightParams& b_;
    int slab_;
    int to_up_;
    int group_;
};

// One thread runs this.
template <const Config& config>
DEVICE_INLINE void load_weights(const GemmParams& params) {
    TileQueue queue(params);
    StageRing<config> ring(params.layout.staging);
    Tile tile = queue.pop_alone();
    if (!params.constant_weights) {
        const WeightTile<config> weights(params.b, tile.column, params.schedule.n, tile.group);
#pragma unroll 1
        for (int block = 0; block < smaller(params.prefetch_blocks, tile.blocks); ++block) {
            weights.prefetch(tile.first_block + block, block == 0);
        }
        ptx::pdl_wait();
    }
#pragma unroll 1
    for (; tile.exists(); tile = queue.pop_alone()) {
        const WeightTile<config> weights(params.b, tile.column, params.schedule.n, tile.group);
#pragma unroll 1
        for (int block = 0; block < tile.blocks; ++block) {
            ring.wait_until_empty();
            if constexpr (config.tiling.is_wide()) {
                ptx::fence_proxy_async();  // the consumers stage their results where the codes were
            }
            weights.load(ring, tile.first_block + block, block == 0);
            ring.advance();
        }
    }
}

// One thread runs this. It loads only the rows that the tile's wgmma reads.
template <const Config& config>
DEVICE_INLINE void load_activations(const GemmParams& params) {
    TileQueue queue(params);
    StageRing<config> ring(params.layout.staging);
    const Tile first = queue.peek();
    ptx::prefetch_map(params.a[config.tiling.width_index(first.rows)]);
    ptx::pdl_wait_then_trigger(params.pdl_trigger);
#pragma unroll 1
    for (Tile tile = queue.pop_alone(); tile.exists(); tile = queue.pop_alone()) {
        const int index = config.tiling.width_index(tile.rows);
        const int bytes = smaller((index + 1) * config.tiling.width_step(), params.schedule.m) * kScaleBlock;
#pragma unroll 1
        for (int block = tile.first_block; block < tile.first_block + tile.blocks; ++block) {
            ring.wait_until_empty();
            const ptx::BoxOrigin at{block * kScaleBlock, tile.row, tile.group * params.a_group_step};
            if constexpr (config.tiling.paired_ctas() == 1) {
                ptx::tma_load(ring.stage(), params.a[index], at, ring.full(), CachePolicy::kNormal);
            } else if (block % 2 == ptx::cluster_rank()) {  // the two CTAs take turns to load a for both
                ptx::tma_load_multicast(ring.stage(), params.a[index], at, ring.full(), CachePolicy::kNormal);
            }
            ring.full().arrive_expecting(bytes);
            ring.advance();
        }
    }
}

// A warp copies the scales of a with cp.async, since they may have any strides and a tile may start at any row.
template <const Config& config>
DEVICE_INLINE void load_activation_scales(const GemmParams& params) {
    constexpr StageLayout kLayout{config};
    constexpr int kColumns = config.a_scales_in_block();
    const MatrixView& scales = params.a_scales;
    TileQueue queue(params);
    StageRing<config> ring(params.layout.staging);
    ptx::pdl_wait();
#pragma unroll 1
    for (Tile tile = queue.pop(); tile.exists(); tile = queue.pop()) {
        const u8* block_start = scales.at(tile.group, tile.row + lane_index(), tile.first_block * kColumns);
        const int own_rows = tile.rows - lane_index();
#pragma unroll 1
        for (int block = tile.first_block; block < tile.first_block + tile.blocks; ++block) {
            ring.wait_until_empty();
            const u32 to = ring.stage() + kLayout.a_scales + scale_offset(lane_index());
#pragma unroll 1
            for (int column = 0; column < kColumns; ++column) {
                const u32 slots = to + column * kLayout.a_scale_pitch;
                const u8* from = block_start + column * scales.column_stride;
                if (kColumns > 1 && block * kColumns + column >= params.a_scale_columns) [[unlikely]] {
#pragma unroll 1
                    for (int row = 0; row < own_rows; row += 32) {
                        ptx::copy_word_or_zeros_async(slots + 4 * row, block_start, false);
                    }
                } else if (config.tiling.width <= 32 || scales.row_stride == 4) {
                    // This needs no arithmetic on addresses, which would take issue slots from the consumers.
#pragma unroll
                    for (int row = 0; row < config.tiling.width; row += 32) {
                        if (row < own_rows) {
                            ptx::copy_word_async(slots + 4 * row, from + 4 * row);
                        }
                    }
                } else {
#pragma unroll 1
                    for (int row = 0; row < own_rows; row += 32) {
                        ptx::copy_word_async(slots + 4 * row, from + row * scales.row_stride);
                    }
                }
            }
            ring.full().arrive_after_copies();
            ring.advance();
            block_start += kColumns * scales.column_stride;
        }
    }
    ptx::wait_for_all_copies();
}

// The same for MXFP8's packed scales, which the warp unpacks. It reads several blocks at once, to wait for L2 less
// often.
template <const Config& config>
DEVICE_INLINE void unpack_activation_scales(const GemmParams& params) {
    constexpr StageLayout kLayout{config};
    constexpr int kRows = ceil_div(config.tiling.width, 32);  // of a lane
    constexpr int kBlocks = larger(1, smaller(4, 8 / kRows));
    TileQueue queue(params);
    StageRing<config> ring(params.layout.staging);
    ptx::pdl_wait();
#pragma unroll 1
    for (Tile tile = queue.pop(); tile.exists(); tile = queue.pop()) {
        const u8* from = params.a_scales.at(tile.group, tile.row + lane_index(), tile.first_block);
        const int own_rows = tile.rows - lane_index();
        const int end = tile.first_block + tile.blocks;
#pragma unroll 1
        for (int first = tile.first_block; first < end; first += kBlocks) {
            u32 words[kBlocks][kRows] = {};
#pragma unroll
            for (int i = 0; i < kBlocks; ++i, from += params.a_scales.column_stride) {
#pragma unroll
                for (int row = 0; row < kRows; ++row) {
                    if (first + i < end && 32 * row < own_rows) {
                        words[i][row] = ptx::load_global_32(from + 32 * row * params.a_scales.row_stride);
                    }
                }
            }
#pragma unroll
            for (int i = 0; i < kBlocks && first + i < end; ++i) {
                // Past the end of K, the bytes may be NaN.
                const u32 inside = (first + i) * kSteps + 2 < params.a_scale_columns ? ~0U : 0xffff;
                ring.wait_until_empty();
                const u32 to = ring.stage() + kLayout.a_scales + scale_offset(lane_index());
#pragma unroll
                for (int row = 0; row < kRows && 32 * row < own_rows; ++row) {
#pragma unroll
                    for (int step = 0; step < kSteps; ++step) {
                        ptx::store_shared(to + step * kLayout.a_scale_pitch + 4 * 32 * row,
                                          __uint_as_float(unpacked_scale(words[i][row] & inside, step)));
                    }
                }
                __syncwarp();
                ring.full().arrive_if(true);
                ring.advance();
            }
        }
    }
}

}  // namespace gemmsmith::sm90::packed
