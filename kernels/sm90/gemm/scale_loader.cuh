// How scales reach the consumers. One warp copies them into each stage's header a word at a time, in the order in which
// a consumer thread reads them. So they may have any strides, and no kernel has to transpose them first. Scales of rows
// past the edge are not copied: whatever the header holds for them only reaches results that are never stored.
#pragma once

#include "kernels/ptx/memory.cuh"
#include "kernels/ptx/staging.cuh"
#include "kernels/sm90/gemm/row_gather.cuh"

namespace gemmsmith::sm90 {

// How many scales of the right operand a thread reads at once.
constexpr int right_scale_vector(const Tiling& tiling) {
    return tiling.width % 16 == 0 ? 4 : 2;
}

// The row whose scale is word `slot` of a header. On the left a thread needs rows r and r + 8. On the right it needs
// two neighbouring rows out of every eight.
constexpr int row_of_scale_slot(const Tiling& tiling, bool left, int slot) {
    const int within = slot % 16;
    if (left) {
        return slot - within + within / 2 + within % 2 * 8;
    }
    if (right_scale_vector(tiling) == 4) {
        return slot - within + within / 4 * 2 + within / 2 % 2 * 8 + within % 2;
    }
    return slot;
}

// The inverse, for the right operand.
constexpr int right_scale_slot_of(const Tiling& tiling, int row) {
    return right_scale_vector(tiling) == 4 ? row / 16 * 16 + row % 8 / 2 * 4 + row / 8 % 2 * 2 + row % 2 : row;
}

// One lane's position in an operand's scales. For each block of K it copies every 32nd of kCount rows.
template <int kCount>
class ScaleStream {
public:
    DEVICE_INLINE ScaleStream(const MatrixView& scales, const Tile& tile, int row, int rows_left)
        : scales_(scales),
          from_(scales.data + tile.group * scales.group_stride + row * scales.row_stride +
                tile.first_block * scales.column_stride),
          rows_left_(rows_left) {}

    DEVICE_INLINE void prefetch() const {
        if (rows_left_ > 0) {
            ptx::prefetch_line(from_);
        }
    }

    DEVICE_INLINE void copy_block(u32 to) {
        const u8* from = from_;
#pragma unroll
        for (int first = 0; first < kCount; first += 32) {
            if (first < rows_left_) {
                ptx::copy_word_async(to + 4 * (first + lane_index()), from);
            }
            from += 32 * scales_.row_stride;
        }
        from_ += scales_.column_stride;
    }

private:
    const MatrixView& scales_;
    const u8* from_;
    int rows_left_;
};

// Like ScaleStream, for an FP4 b, whose rows have four scales in each block of K: one packed word, or four floats that
// four lanes copy. Scales past the end of K or of N become zeros, so that they cause no extra dequantisation pass.
template <const GemmConfig& config>
class Fp4ScaleStream {
public:
    DEVICE_INLINE Fp4ScaleStream(const GemmParams& params, const Tile& tile, int rows)
        : params_(params),
          from_(params.b_scales.data + tile.group * params.b_scales.group_stride +
                (tile.column + lane_index() / kLanes) * params.b_scales.row_stride +
                tile.first_block * params.b_scales.column_stride + lane_index() % kLanes * params.b_step_stride),
          rows_left_(rows - lane_index() / kLanes),
          blocks_left_(params.schedule.k_blocks - tile.first_block) {}

    DEVICE_INLINE void copy_block(u32 to) {
        const int steps = --blocks_left_ == 0 ? params_.last_steps : 4;
        const int bytes = config.b.has_packed_scales() ? steps : (lane_index() % kLanes < steps ? 4 : 0);
        const u8* from = from_;
#pragma unroll
        for (int first = 0; first < config.tiling.n(); first += 32 / kLanes) {
            if (first + 32 / kLanes <= config.tiling.n() || first + lane_index() / kLanes < config.tiling.n()) {
                ptx::copy_bytes_async(to + 4 * (first * kLanes + lane_index()), from, first < rows_left_ ? bytes : 0);
            }
            from += 32 / kLanes * params_.b_scales.row_stride;
        }
        from_ += params_.b_scales.column_stride;
    }

private:
    static constexpr int kLanes = config.b.has_packed_scales() ? 1 : 4;  // that copy one row's scales

    const GemmParams& params_;
    const u8* from_;
    int rows_left_;
    int blocks_left_;
};

template <const GemmConfig& config>
DEVICE_INLINE auto stream_b_scales(const GemmParams& params, const Tile& tile) {
    const int columns = smaller(config.tiling.n(), params.schedule.n - tile.column);
    if constexpr (config.fp4()) {
        return Fp4ScaleStream<config>(params, tile, columns);
    } else if constexpr (config.swiglu()) {
        const int up_blocks = params.schedule.n / config.tiling.n();  // lane 0 has gate's scale, and lane 1 up's
        const int row = tile.column / config.tiling.n() + lane_index() * up_blocks;
        return ScaleStream<1>(params.b_scales, tile, row, columns - lane_index() * kScaleRows);
    } else if constexpr (config.b_row_scales()) {
        const int row = row_of_scale_slot(config.tiling, false, lane_index());
        return ScaleStream<config.tiling.n()>(params.b_scales, tile, tile.column + row, columns - row);
    } else {
        static_assert(config.segments() <= 32);
        const int column = lane_index() * config.segment_columns();
        return ScaleStream<1>(params.b_scales, tile, (tile.column + column) / kScaleRows, columns - column);
    }
}

template <const GemmConfig& config>
DEVICE_INLINE auto gather_rows(const GemmParams& params, const Tile& tile) {
    if constexpr (config.a_gathered) {
        return RowGather<config, 0>(params, tile);
    } else {
        return nullptr;
    }
}

template <const GemmConfig& config>
DEVICE_INLINE void load_scales(const GemmParams& params) {
    constexpr StageLayout kLayout{config};
    const int row = row_of_scale_slot(config.tiling, !config.tiling.swap_ab(), lane_index());
    TileQueue queue(params);
    StageRing<config> ring(params);

    const bool preloads = config.has_prologue() && params.preload_blocks > 0;
    constexpr bool kWaitsLate = config.schedule == Schedule::kDense && !config.fp4() && !config.has_column_scale();
    if (preloads) {
        ptx::fence_acquire();  // b's scales are constant, but L1 may hold what an earlier call kept at their address
    } else if (!kWaitsLate) {
        ptx::pdl_wait();
    }
    for (Tile tile = queue.copy_front(); tile.exists(); tile = queue.copy_front()) {
        queue.pop();
        [[maybe_unused]] ScaleStream<config.tiling.m()> a(params.a_scales, tile, tile.row + row, tile.rows - row);
        [[maybe_unused]] auto b = stream_b_scales<config>(params, tile);
        if constexpr (kWaitsLate) {
            if (queue.count() == 1 && !preloads) {
                // The prefetches also keep ptxas from sinking the address arithmetic below the PDL wait.
                if (tile.blocks > 0) {
                    b.prefetch();
                    if constexpr (!config.has_prologue()) {
                        a.prefetch();
                    }
                }
                ptx::pdl_wait();
            }
        }
        [[maybe_unused]] auto rows = gather_rows<config>(params, tile);
#pragma unroll 1
        for (int block = 0; block < tile.blocks; ++block) {
            ring.wait_until_empty();
            if constexpr (config.a_gathered) {
                rows.copy_block(16 * ring.tiles() + kLayout.a);
            }
            if constexpr (!config.has_column_scale()) {
                b.copy_block(ring.header() + (config.fp4() ? kLayout.fp4_scales : kLayout.b_scales));
            }
            if constexpr (!config.has_prologue()) {
                a.copy_block(ring.header() + kLayout.a_scales);
            }
            ring.full().arrive_after_copies();
            ring.advance();
        }
        unrolled<config.c_stages()>([&](auto /*stage*/) {
            ring.wait_until_empty();
            ring.full().arrive_if(true);
            ring.advance();
        });
        // The epilogue loads these a few stages later, while the tensor cores may be idle.
        if constexpr (config.has_column_scale()) {
            const int column = tile.column + lane_index() * (config.tiling.n() - 1) / 31;
            ptx::prefetch_line_to_l1(params.b_scales.at(tile.group, smaller(column, params.schedule.n - 1), 0));
        }
    }
    ptx::wait_for_all_copies();
}

}  // namespace gemmsmith::sm90
