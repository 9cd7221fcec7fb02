// The Hopper GEMM for prepacked MXFP4 weights (kernels/common/prepacked.h). It computes the transposed product: b is
// the operand that wgmma takes from registers, where FP4 is expanded, and a tile has 8 to 96 rows of a.
//
// A CTA is persistent and warp-specialised:
//
//     scheduler       works out the CTA's tiles and queues them. It is also the watchdog
//     weight loader   fills the stages with b's codes and scales, by TMA
//     a loader        adds a, by TMA
//     scale loader    adds the scales of a
//     consumers       expand, multiply, reduce a split K across the cluster, and store
//
// A stage's `full` barrier counts the three loaders, and its `empty` barrier the consumer warps. Nothing reads a tensor
// into the SM, or writes one, before the PDL wait, except b and the groups' layout where those are promised to be
// constant. The PDL trigger comes after that wait.
#pragma once

#include "kernels/sm90/cluster_sum.cuh"
#include "kernels/sm90/packed/epilogue.cuh"
#include "kernels/sm90/packed/expander.cuh"
#include "kernels/sm90/packed/gated_epilogue.cuh"
#include "kernels/sm90/packed/producers.cuh"
#include "kernels/sm90/padding.cuh"

namespace gemmsmith::sm90::packed {

enum ProducerWarp { kWeightLoader, kActivationLoader, kScaleLoader, kScheduler };

template <const Config& config>
DEVICE_INLINE bool splits(const GemmParams& params) {
    return config.can_split_k() && params.schedule.split_k > 1;
}

// CTAs that multicast use each other's barriers, from their start to their end.
template <const Config& config>
DEVICE_INLINE void sync_pair() {
    if constexpr (config.tiling.paired_ctas() > 1) {
        __syncwarp();
        ptx::cluster_arrive();
        ptx::cluster_wait();
    }
}

template <const Config& config>
DEVICE_INLINE void set_up(const GemmParams& params, int warp) {
    constexpr int kConsumerWarps = config.tiling.consumer_warps();
    static_assert(kConsumerWarps <= kMostConsumerWarps);
    const Control& control = control_of(params);
    const int lane = lane_index();
    if (warp == kConsumerWarps + kWeightLoader && lane == 0) {
        ptx::prefetch_map(params.b.codes);
        ptx::prefetch_map(params.b.scales);
    }
    // A loader that uses TMA arrives once, and one that uses cp.async with every lane.
    StageRing<config>::init_barriers(params.layout.staging, 1 + 1 + 32);
    if (warp == kConsumerWarps + kScheduler && lane < kQueueDepth) {
        barrier_at(control.tile_full[lane]).init(1);
        barrier_at(control.tile_empty[lane]).init(kConsumerWarps + config.tiling.expander_warps() + 3);
    }
    if (warp == kConsumerWarps + kScaleLoader && lane <= kConsumerWarps) {
        barrier_at(lane < kConsumerWarps ? control.delivered[lane] : control.finished)
            .init(lane < kConsumerWarps ? 1 : kConsumerWarps);
    }
    if (config.tiling.is_wide() && warp == kConsumerWarps + kActivationLoader && lane < kExpandedBuffers) {
        barrier_at(control.expanded[lane]).init(config.tiling.expander_warps());
    }
    ptx::publish_barriers();
}

template <const Config& config>
DEVICE_INLINE void produce(const GemmParams& params, int role) {
    if (role == kWeightLoader) {
        if (ptx::elect_one()) {
            load_weights<config>(params);
        }
    } else if (role == kActivationLoader) {
        if (ptx::elect_one()) {
            load_activations<config>(params);
        }
    } else if (role == kScaleLoader) {
        if (config.a_block == kMxScaleBlock && params.a_scale_words) {
            unpack_activation_scales<config>(params);
        } else {
            load_activation_scales<config>(params);
        }
    } else if (config.tiling.expander_warps() == 0 || role == kScheduler) {
        schedule_tiles<config>(params);
        watchdog_of(params).watch();
    } else if constexpr (config.tiling.expander_warps() > 0) {
        Expander<config>(params, role - kProducerWarps).run();
    }
    __syncwarp();
}

// Returns a mask of this warp's epilogue subtiles that now hold complete sums.
template <const Config& config>
DEVICE_INLINE u32 reduce_split_k(const GemmParams& params, Accumulator<config>& accumulator, int rows, int warp) {
    return sum_across_cluster<config.tiling.epi_tiles(), kEpiTileBytes>(
        params.schedule, shared_base() + params.layout.reduction_buffer, barrier_at(control_of(params).delivered[warp]),
        warp, [&](int epi_tile) {
            return EpiTileSums<kEpiTileValues>{accumulator.values + epi_tile * kEpiTileValues,
                                               epi_tile * config.tiling.epi_tile_rows() < rows};
        });
}

// Every branch around the mainloop goes through uniform(), or ptxas keeps wgmma's descriptors out of uniform registers.
template <const Config& config, template <int> typename Mma>
DEVICE_INLINE void consume(const GemmParams& params, int warp) {
    TileQueue queue(params);
    MainLoop<config, Mma> main_loop(params.layout.staging, warp);
#pragma unroll 1
    while (true) {
        const int blocks = uniform(queue.peek().blocks);
        const int rows = uniform(queue.front().rows);
        if (blocks < 0) {
            return;
        }
        Accumulator<config> accumulator;
        main_loop.run(accumulator, blocks, rows);
        Tile tile = queue.pop();
        tile.rows = rows;
        tile.column = uniform(tile.column);
        if constexpr (config.epilogue.is_gated()) {
            GatedEpilogue<config>(params, tile, warp).store(accumulator, ~0U);
        } else {
            const u32 owned = splits<config>(params) ? reduce_split_k(params, accumulator, tile.rows, warp) : ~0U;
            Epilogue<config>(params, tile, warp).store(accumulator, owned);
        }
        __syncwarp();
    }
}

// consume_tiles(warp) multiplies and stores all the CTA's tiles.
template <const Config& config>
DEVICE_INLINE void run_warps(const GemmParams& params, const auto& consume_tiles) {
    constexpr Tiling kTiling = config.tiling;
    const int warp = warp_index();
    set_up<config>(params, warp);
    __syncthreads();
    // Every warp both arrives and waits, because the cluster barrier hangs if some exit without arriving.
    if (splits<config>(params)) {
        ptx::cluster_arrive();
    }
    sync_pair<config>();
    if (warp < kTiling.consumer_warps()) {
        ptx::grow_registers<kTiling.registers().consumer>();
        if (splits<config>(params)) {
            ptx::cluster_wait();
        }
        ptx::pdl_wait();
        consume_tiles(warp);
        if constexpr (config.schedule == Schedule::kRowGroups && !config.epilogue.is_gated()) {
            clear_padding<config>(params, warp_index(), kTiling.consumer_warps());
        }
        watchdog_of(params).report_finished();
        sync_pair<config>();
        return;
    }
    ptx::shrink_registers<kTiling.registers().producer>();
    produce<config>(params, warp - kTiling.consumer_warps());
    if (splits<config>(params)) {
        ptx::cluster_wait();
    }
    sync_pair<config>();
}

template <const Config& config, template <int> typename Mma>
DEVICE_INLINE void gemm(const GemmParams& params) {
    run_warps<config>(params, [&](int warp) { consume<config, Mma>(params, warp); });
}

}  // namespace gemmsmith::sm90::packed
