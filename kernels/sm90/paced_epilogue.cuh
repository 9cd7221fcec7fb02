// Stores a tile of two pieces in four steps, each short enough to hide behind one piece's wgmmas. A step *stages* a
// piece in the warp's two buffers, or *sends* them to the copy engine:
//
//     when           the tile ends   the next tile's first piece is multiplied   its second   its third
//     the warp       stages 0        sends 0                                     stages 1     sends 1
//
// Staging any earlier leaves ptxas too few registers to keep the sums out of their partial sums' banks, which costs 8%.
#pragma once

#include "kernels/sm90/wide_epilogue.cuh"

namespace gemmsmith::sm90 {

template <const GemmConfig& config>
class PacedEpilogue : WideEpilogue<config> {
    using Wide = WideEpilogue<config>;

public:
    using Wide::aim_at;
    using Wide::finish;

    DEVICE_INLINE PacedEpilogue(const GemmParams& params, int warp) : Wide(params, warp) {}

    // For a halved tile, whose one piece is the slabs in `owned`.
    DEVICE_INLINE void store(Sums<config>& sums, const Tile& tile, u32 owned) {
        aim_at(tile);
        unrolled<2>([&](auto piece) {
            if ((owned >> 2 * piece & 1) != 0) {
                Wide::template apply_alpha_and_bias<piece * kWidth, kWidth>(sums);
                stage<piece>(sums);
                send<piece>();
            }
        });
    }

    DEVICE_INLINE void store_or_defer(Sums<config>& sums, bool main_loop_follows) {
        Wide::template apply_alpha_and_bias<0, kWidth>(sums);
        stage<0>(sums);
        Wide::template apply_alpha_and_bias<kWidth, kWidth>(sums);
        this->deferred_ = main_loop_follows;
        if (!main_loop_follows) {
            send<0>();
            stage<1>(sums);
            send<1>();
        }
    }

    template <int kPiece>
    DEVICE_INLINE void store_deferred(Sums<config>& sums) {
        if (!this->deferred_) {
            return;
        }
        if constexpr (kPiece == 0) {
            send<0>();
        } else {
            stage<1>(sums);
        }
    }

    DEVICE_INLINE void end_deferred_store() {
        if (this->deferred_) {
            send<1>();
        }
    }

private:
    static constexpr int kWidth = config.tiling.width;
    static constexpr int kSlabColumns = config.slab_width();
    static_assert(config.tiling.left_parts == 1 && config.tiling.right_parts == 2 && kWidth == 2 * kSlabColumns);

    [[nodiscard]] DEVICE_INLINE u32 buffer_of(int slab) const {
        return shared_base() + this->params_.layout.staging + (2 * this->warp_ + slab) * store_buffer_bytes(config);
    }

    template <int kPiece>
    DEVICE_INLINE void stage(Sums<config>& sums) const {
        ptx::wait_for_store_reads<0>();
        __syncwarp();
#pragma unroll
        for (int slab = 0; slab < 2; ++slab) {
            typename Wide::Pairs pairs;
            Wide::template pack<kSlabColumns>(pairs, sums.slab(2 * kPiece + slab));
            Wide::template stage_pairs<kSlabColumns>(buffer_of(slab), pairs);
        }
    }

    template <int kPiece>
    DEVICE_INLINE void send() const {
        const GemmParams& params = this->params_;
        const auto origin_of = [&](int slab) {
            const ptx::BoxOrigin& tile = this->origin_;
            return ptx::BoxOrigin{column_of_d<config>(params, tile.x + kPiece * kWidth + slab * kSlabColumns), tile.y,
                                  tile.z};
        };
        if (Wide::kRagged && uniform(this->rows_ < kWarpRows)) {
#pragma unroll 1
            for (int slab = 0; slab < 2; ++slab) {
                Wide::template copy_rows<kBlockBytes>(buffer_of(slab), origin_of(slab), this->rows_);
            }
            return;
        }
        ptx::fence_for_copy_engine();
        __syncwarp();
        if (ptx::elect_one()) {
            ptx::store_box(params.d, origin_of(0), buffer_of(0), params.output.policy);
            ptx::store_box(params.d, origin_of(1), buffer_of(1), params.output.policy);
            ptx::commit_stores();
        }
        __syncwarp();
    }
};

}  // namespace gemmsmith::sm90
