// Stores a wide tile. Each warp stores its own 16 rows through its own staging buffers, so no barrier joins the warps.
// Store::kVectors hands epilogue subtiles to TMA, which clips them at d's edge. Store::kElements takes any alignment
// and any c. Store::kVectorsWithC is like the first, after add_residual().
//
// `owned` has a bit for each of the warp's epilogue subtiles that this CTA stores: split-K and a split tail wave leave
// the others to other CTAs.
#pragma once

#include "kernels/ptx/convert.cuh"
#include "kernels/ptx/tma.cuh"
#include "kernels/sm90/gemm/accumulator.cuh"
#include "kernels/sm90/gemm/residual.cuh"

namespace gemmsmith::sm90 {

template <const GemmConfig& config>
class WideEpilogue {
public:
    DEVICE_INLINE WideEpilogue(const GemmParams& params, int warp) : params_(params), warp_(warp) {}

    DEVICE_INLINE void store(Accumulator<config>& accumulator, const Tile& tile, u32 owned) {
        if constexpr (config.store == Store::kElements) {
            store_elements(accumulator, tile, owned);
        } else {
            aim_at(tile);
            apply_epilogue(accumulator);
            store_epi_tiles(accumulator, owned);
        }
    }

    // Notes where a tile goes, so that it can be popped from the queue before it is stored.
    DEVICE_INLINE void aim_at(const Tile& tile) {
        const int first_row = first_left_row(kTiling, warp_);
        origin_ = {uniform(tile.column), uniform(tile.row) + first_row, 0};
        if constexpr (!config.has_one_output()) {
            origin_.z = uniform(tile.group * static_cast<int>(params_.d_is_grouped()));
        }
        if constexpr (kRagged) {
            rows_ = uniform(tile.rows) - first_row;
        }
        if constexpr (config.has_column_scale() && !config.has_one_output()) {
            group_ = uniform(tile.group);
        }
    }

    // For the tile of aim_at(). c is added last, so this applies the rest of the epilogue too.
    DEVICE_INLINE void add_residual(Accumulator<config>& accumulator, StageReader<config>& stages) const {
        apply_to_columns<0, kTiling.n()>(accumulator);
        Residual<config>::add(accumulator, stages, params_.output.beta, warp_);
    }

    // Finishes the tile of aim_at(). If a mainloop follows, the store is deferred so that it overlaps that one.
    DEVICE_INLINE void store_or_defer(Accumulator<config>& accumulator, bool main_loop_follows) {
        apply_epilogue(accumulator);
        deferred_ = main_loop_follows;
        if constexpr (kHolds) {
            unrolled<config.epi_tiles_per_warp()>([&](auto epi_tile) {
                pack<config.width_of_epi_tile(epi_tile)>(held_[epi_tile], accumulator.epi_tile(epi_tile));
            });
            next_held_ = deferred_ ? 0 : config.epi_tiles_per_warp();
        }
        if (!deferred_) {
            store_epi_tiles(accumulator, ~0U);
        }
    }

    // In place of store_or_defer(), for a tile that another CTA finishes.
    DEVICE_INLINE void store_nothing() { deferred_ = false; }

    // For a deferred tile: stores the epilogue subtiles that begin in this MMA subtile, before that is overwritten.
    template <int kSubtile>
    DEVICE_INLINE void store_deferred(Accumulator<config>& accumulator) {
        if (!deferred_) {
            return;
        }
        unrolled<config.epi_tiles_per_warp()>([&](auto epi_tile) {
            constexpr int kFirstColumn = epi_tile % config.epi_tiles_per_part() * config.epi_tile_width();
            if constexpr (epi_tile / config.epi_tiles_per_part() * kTiling.right_parts + kFirstColumn / kTiling.width ==
                          kSubtile) {
                store_epi_tile<epi_tile>(accumulator);
            }
        });
    }

    // The plain mainloop overwrites the whole accumulator at once, so a deferred tile is held in registers of its own,
    // as 16-bit pairs. This stores its next epilogue subtile, and returns whether there is another.
    DEVICE_INLINE bool store_held_epi_tile() {
        if (next_held_ == config.epi_tiles_per_warp()) {
            return false;
        }
        unrolled<config.epi_tiles_per_warp()>([&](auto epi_tile) {
            if (next_held_ == epi_tile) {
                const u32 buffer = acquire_buffer();
                stage_pairs<config.width_of_epi_tile(epi_tile)>(buffer, held_[epi_tile]);
                send_epi_tile<epi_tile>(buffer);
            }
        });
        return ++next_held_ < config.epi_tiles_per_warp();
    }

    // Shared memory must outlive TMA's reads.
    DEVICE_INLINE void finish() const { ptx::wait_for_store_reads<0>(); }

protected:
    static constexpr Tiling kTiling = config.tiling;
    static constexpr DType kType = config.epilogue.d;
    static constexpr int kBytes = config.d_bytes();
    static constexpr bool kRagged = config.schedule == Schedule::kRowGroups;  // a tile may end inside d
    static constexpr bool kHolds = kTiling.overlaps_epilogue && !config.scaled();
    using Pairs = u32[config.epi_tile_width() / 4];

    template <int kFirstColumn = 0, int kColumns = kTiling.n()>
    DEVICE_INLINE void apply_epilogue(Accumulator<config>& accumulator) const {
        if constexpr (!config.loads_c_by_tma()) {
            apply_to_columns<kFirstColumn, kColumns>(accumulator);
        }
    }

    template <int kFirstColumn, int kColumns>
    DEVICE_INLINE void apply_to_columns(Accumulator<config>& accumulator) const {
        constexpr int kRuns = ceil_div(kColumns, 32);
        const OutputParams& output = params_.output;
        if (!config.always_applies_epilogue() && !output.affine) [[likely]] {
            return;
        }
        float factors[kRuns];
#pragma unroll
        for (int run = 0; run < kRuns; ++run) {
            factors[run] = column_factor<config>(params_, group_, origin_.x + kFirstColumn + 32 * run + lane_index());
        }
        u32 bits[kRuns] = {};
#pragma unroll
        for (int run = 0; run < kRuns; ++run) {
            const int column = origin_.x + kFirstColumn + 32 * run + lane_index();
            if (output.bias != nullptr && column < params_.schedule.n) {
                bits[run] = ptx::load_bits(output.bias + column * output.bias_stride, output.bias_type);
            }
        }
#pragma unroll
        for (int i = 0; i < kColumns / 2; i += 4) {
            const float biases = ptx::to_float(bits[i / 16], output.bias_type);
#pragma unroll
            for (int j = 0; j < 2; ++j) {
                const int lane = 2 * (i % 16 + lane_index() % 4) + j;
                const float bias = __shfl_sync(kAllLanes, biases, lane);
                const float factor =
                    config.has_column_scale() ? __shfl_sync(kAllLanes, factors[i / 16], lane) : output.alpha;
#pragma unroll
                for (auto& part : accumulator.values) {
                    float* values = part + kFirstColumn / 2 + i + j;
                    values[0] = epilogue_value(values[0], factor, bias, config.epilogue.activation);
                    values[2] = epilogue_value(values[2], factor, bias, config.epilogue.activation);
                }
            }
        }
    }

    DEVICE_INLINE void store_epi_tiles(Accumulator<config>& accumulator, u32 owned) {
        unrolled<config.epi_tiles_per_warp()>([&](auto epi_tile) {
            if ((owned >> epi_tile & 1) != 0) {
                store_epi_tile<epi_tile>(accumulator);
            }
        });
    }

    // Where a row's 16-byte chunk lies in a staging buffer. Only rows of 128 bytes are swizzled.
    template <int kRowBytes>
    DEVICE_INLINE static u32 chunk_offset(int row, int chunk) {
        return row * kRowBytes + 16 * (kRowBytes == kBlockBytes ? chunk ^ row % 8 : chunk);
    }

    template <int kColumns, int kRowBytes>
    DEVICE_INLINE static void stage_floats(u32 buffer, const float* values) {
        const int lane = lane_index();
#pragma unroll
        for (int i = 0; i < kColumns / 2; i += 2) {
            const u32 chunk = chunk_offset<kRowBytes>(lane / 4 + i / 2 % 2 * 8, i / 4 * 2 + lane / 2 % 2);
            ptx::store_shared(buffer + chunk + lane % 2 * 8, detached(values[i]), detached(values[i + 1]));
        }
    }

    template <int kColumns>
    DEVICE_INLINE static void pack(Pairs& pairs, const float* values) {
#pragma unroll
        for (int i = 0; i < kColumns / 4; ++i) {
            pairs[i] = ptx::pack_pair<kType>(values[2 * i], values[2 * i + 1]);
        }
    }

    template <int kColumns>
    DEVICE_INLINE static void stage_pairs(u32 buffer, const Pairs& pairs) {
        const int lane = lane_index();
#pragma unroll
        for (int i = 0; i + 4 <= kColumns / 4; i += 4) {
            const u32 blocks[4] = {pairs[i], pairs[i + 1], pairs[i + 2], pairs[i + 3]};
            ptx::store_matrices(buffer + chunk_offset<2 * kColumns>(lane % 16, i / 2 + lane / 16), blocks);
        }
        if constexpr (kColumns % 16 != 0) {
            const u32 blocks[2] = {pairs[kColumns / 4 - 2], pairs[kColumns / 4 - 1]};
            ptx::store_matrices(buffer + chunk_offset<2 * kColumns>(lane % 16, kColumns / 8 - 1), blocks);
        }
    }

    [[nodiscard]] DEVICE_INLINE u32 buffer_at(u32 index) const {
        const int buffers = params_.layout.buffering.store_buffers;
        return shared_base() + params_.layout.staging +
               (warp_ * buffers + (index & (buffers - 1))) * store_buffer_bytes(config);
    }

    DEVICE_INLINE u32 acquire_buffer() {
        const int buffers = params_.layout.buffering.store_buffers;
        ptx::wait_for_store_reads<3>();
        if (buffers <= 2) {
            ptx::wait_for_store_reads<1>();
        }
        if (buffers == 1) {
            ptx::wait_for_store_reads<0>();
        }
        __syncwarp();
        return buffer_at(stored_);
    }

    template <int kEpiTile>
    DEVICE_INLINE void store_epi_tile(Accumulator<config>& accumulator) {
        constexpr int kColumns = config.width_of_epi_tile(kEpiTile);
        const u32 buffer = acquire_buffer();
        if constexpr (kBytes == 4) {
            stage_floats<kColumns, 4 * kColumns>(buffer, accumulator.epi_tile(kEpiTile));
        } else {
            Pairs pairs;
            pack<kColumns>(pairs, accumulator.epi_tile(kEpiTile));
            stage_pairs<kColumns>(buffer, pairs);
        }
        send_epi_tile<kEpiTile>(buffer);
    }

    template <int kEpiTile>
    DEVICE_INLINE void send_epi_tile(u32 buffer) {
        constexpr int kColumns = config.width_of_epi_tile(kEpiTile);
        const int part_row = kEpiTile / config.epi_tiles_per_part() * kMmaRows;
        const int column = origin_.x + kEpiTile % config.epi_tiles_per_part() * config.epi_tile_width();
        const ptx::BoxOrigin at{column_of_d<config>(params_, column), origin_.y + part_row, origin_.z};
        if (kRagged && uniform(rows_ - part_row < kWarpRows)) {
            copy_rows<kColumns * kBytes>(buffer, at, rows_ - part_row);
            return;
        }
        ptx::fence_proxy_async();
        __syncwarp();
        if (ptx::elect_one()) {
            const TensorMap& map = kColumns * kBytes == kBlockBytes ? params_.d : params_.d_tail;
            if (config.can_accumulate() && params_.output.accumulates) {
                ptx::tma_reduce_add(map, at, buffer, params_.output.policy);
            } else {
                ptx::tma_store(map, at, buffer, params_.output.policy);
            }
            ptx::commit_stores();
        }
        __syncwarp();
        ++stored_;
    }

    // Stores the epilogue subtile in which a group ends. TMA would write all 16 rows, and so into the next group.
    template <int kRowBytes>
    DEVICE_INLINE void copy_rows(u32 buffer, ptx::BoxOrigin at, int rows) const {
        const int chunk = lane_index() % 8;
        const int column = at.x + chunk * 16 / kBytes;
        __syncwarp();
        if (16 * chunk < kRowBytes && column < params_.schedule.n) {
#pragma unroll 1
            for (int row = lane_index() / 8; row < rows; row += 4) {
                const uint4 vector = ptx::load_shared_128(buffer + chunk_offset<kRowBytes>(row, chunk));
                ptx::store_global_128(params_.output.d_row(at.z, at.y + row) + i64{column} * kBytes, vector);
            }
        }
    }

    // Passes runs of 32 columns through shared memory, so that a lane has one column and the warp writes whole rows.
    // The loop is not unrolled, which keeps this rarer path from doubling the compile time.
    DEVICE_INLINE void store_elements(Accumulator<config>& accumulator, const Tile& tile, u32 owned) const {
        constexpr int kRunsPerPart = ceil_div(kTiling.n(), 32);
        const OutputParams& output = params_.output;
        const int lane = lane_index();
        const u32 buffer = buffer_at(0);
#pragma unroll 1
        for (int run = 0; run < kTiling.left_parts * kRunsPerPart; ++run) {
            const int part = run / kRunsPerPart;
            const int first_column = run % kRunsPerPart * 32;
            if ((owned >> (part * config.epi_tiles_per_part() + first_column / config.epi_tile_width()) & 1) == 0) {
                continue;
            }
            __syncwarp();
            unrolled<kTiling.left_parts * kRunsPerPart>([&](auto candidate) {
                constexpr int kFirst = candidate % kRunsPerPart * 32;
                if (run == candidate) {
                    stage_floats<smaller(32, kTiling.n() - kFirst), kBlockBytes>(
                        buffer, accumulator.values[candidate / kRunsPerPart] + kFirst / 2);
                }
            });
            __syncwarp();

            const int first_row = first_left_row(kTiling, warp_) + part * kMmaRows;
            const int row = tile.row + first_row;
            const int column = tile.column + first_column + lane;
            const bool inside = first_column + lane < kTiling.n() && column < params_.schedule.n;
            const int rows = inside ? tile.rows - first_row : 0;
            const float factor = column_factor<config>(params_, tile.group, column);
            u32 bias_bits = 0;
            if (output.bias != nullptr && inside) {
                bias_bits = ptx::load_bits(output.bias + column * output.bias_stride, output.bias_type);
            }
            u32 addends[kWarpRows] = {};
            if (output.c != nullptr) {
                const u8* from = output.c_row(tile.group, row) + i64{column} * kBytes;
#pragma unroll
                for (int i = 0; i < kWarpRows; ++i) {
                    if (i < rows) {
                        addends[i] = ptx::load_bits(from, kType);
                    }
                    from += output.c_stride;
                }
            }
            const float bias = ptx::to_float(bias_bits, output.bias_type);
            u8* to = output.d_row(tile.group, row) + i64{column_of_d<config>(params_, column)} * kBytes;
#pragma unroll
            for (int i = 0; i < kWarpRows; ++i) {
                float value = 0;
                ptx::load_shared<1>(&value, buffer + chunk_offset<kBlockBytes>(i, lane / 4) + lane % 4 * 4);
                if (i < rows) {
                    value = epilogue_value(value, factor, bias, config.epilogue.activation);
                    ptx::store_element<kType>(to, with_residual(value, ptx::to_float(addends[i], kType), output.beta));
                }
                to += output.d_stride;
            }
        }
    }

    const GemmParams& params_;
    int warp_;
    u32 stored_ = 0;
    bool deferred_ = false;
    Pairs held_[kHolds ? config.epi_tiles_per_warp() : 1];
    int next_held_ = config.epi_tiles_per_warp();
    ptx::BoxOrigin origin_{};  // where this warp's rows start in d
    int rows_ = 0;             // from there to the end of the tile
    int group_ = 0;            // for the column scale
};

}  // namespace gemmsmith::sm90
