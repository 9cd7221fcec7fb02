// Stores a tile of two MMA subtiles in four steps, each short enough to hide behind one subtile's wgmmas. Longer steps
// idle the tensor cores, which costs 7% at K = 512. A step *stages* a subtile in the warp's two buffers, or *sends*
// those to TMA:
//
//     when       the tile ends   during the next tile's first wgmmas   its second   its third
//     the warp   stages 0        sends 0                               stages 1     sends 1
//
// Staging any earlier leaves ptxas too few registers to keep the accumulators out of their partial sums' register
// banks, which costs 8%.
#pragma once

#include "kernels/sm90/gemm/wide_epilogue.cuh"

namespace gemmsmith::sm90 {

template <const GemmConfig& config>
class PipelinedEpilogue : WideEpilogue<config> {
    using Wide = WideEpilogue<config>;

public:
    using Wide::add_residual;
    using Wide::aim_at;
    using Wide::finish;
    using Wide::store_nothing;

    DEVICE_INLINE PipelinedEpilogue(const GemmParams& params, int warp) : Wide(params, warp) {}

    // For a tile of a split tail wave: stores the one MMA subtile whose epilogue subtiles are in `owned`.
    DEVICE_INLINE void store(Accumulator<config>& accumulator, const Tile& tile, u32 owned) {
        aim_at(tile);
        unrolled<2>([&](auto subtile) {
            if ((owned >> 2 * subtile & 1) != 0) {
                Wide::template apply_epilogue<subtile * kWidth, kWidth>(accumulator);
                stage<subtile>(accumulator);
                send<subtile>();
            }
        });
    }

    DEVICE_INLINE void store_or_defer(Accumulator<config>& accumulator, bool main_loop_follows) {
        Wide::template apply_epilogue<0, kWidth>(accumulator);
        stage<0>(accumulator);
        Wide::template apply_epilogue<kWidth, kWidth>(accumulator);
        this->deferred_ = main_loop_follows;
        if (!main_loop_follows) {
            send<0>();
            stage<1>(accumulator);
            send<1>();
        }
    }

    template <int kSubtile>
    DEVICE_INLINE void store_deferred(Accumulator<config>& accumulator) {
        if (!this->deferred_) {
            return;
        }
        if constexpr (kSubtile == 0) {
            send<0>();
        } else {
            stage<1>(accumulator);
        }
    }

    DEVICE_INLINE void end_deferred_store() {
        if (this->deferred_) {
            send<1>();
        }
    }

private:
    static constexpr int kWidth = config.tiling.width;
    static constexpr int kEpiTileColumns = config.epi_tile_width();
    static_assert(config.tiling.left_parts == 1 && config.tiling.right_parts == 2 && kWidth == 2 * kEpiTileColumns);

    [[nodiscard]] DEVICE_INLINE u32 buffer_of(int epi_tile) const {
        return shared_base() + this->params_.layout.staging + (2 * this->warp_ + epi_tile) * store_buffer_bytes(config);
    }

    template <int kSubtile>
    DEVICE_INLINE void stage(Accumulator<config>& accumulator) const {
        ptx::wait_for_store_reads<0>();
        __syncwarp();
#pragma unroll
        for (int epi_tile = 0; epi_tile < 2; ++epi_tile) {
            typename Wide::Pairs pairs;
            Wide::template pack<kEpiTileColumns>(pairs, accumulator.epi_tile(2 * kSubtile + epi_tile));
            Wide::template stage_pairs<kEpiTileColumns>(buffer_of(epi_tile), pairs);
        }
    }

    template <int kSubtile>
    DEVICE_INLINE void send() const {
        const GemmParams& params = this->params_;
        const auto origin_of = [&](int epi_tile) {
            const ptx::BoxOrigin& tile = this->origin_;
            return ptx::BoxOrigin{column_of_d<config>(params, tile.x + kSubtile * kWidth + epi_tile * kEpiTileColumns),
                                  tile.y, tile.z};
        };
        if (Wide::kRagged && uniform(this->rows_ < kWarpRows)) {
#pragma unroll 1
            for (int epi_tile = 0; epi_tile < 2; ++epi_tile) {
                Wide::template copy_rows<kBlockBytes>(buffer_of(epi_tile), origin_of(epi_tile), this->rows_);
            }
            return;
        }
        ptx::fence_proxy_async();
        __syncwarp();
        if (ptx::elect_one()) {
            ptx::tma_store(params.d, origin_of(0), buffer_of(0), params.output.policy);
            ptx::tma_store(params.d, origin_of(1), buffer_of(1), params.output.policy);
            ptx::commit_stores();
        }
        __syncwarp();
    }
};

}  // namespace gemmsmith::sm90
