// The Blackwell GEMM. It has been simulated, and has not run on that hardware.
//
// A CTA is persistent and warp-specialised, and pipeline.cuh says what each of its barriers guards:
//
//     scheduler       works out the CTA's tiles and queues them
//     tile loader     fills the pipeline's stages with a and b, by TMA
//     scale loader    adds their scales to the stages
//     scale preparer  puts those into the form that the tensor cores or the consumers take
//     MMA issuer      multiplies into a ring of accumulators in TMEM. In a pair, the leader's does so for both CTAs
//     consumers       four or eight warps that read the accumulators, reduce a split K across the cluster, and store
//     spare           clears the padding between groups, and is the watchdog when one is asked for
//
// Nothing reads or writes a tensor before the PDL wait. The PDL trigger comes after it, and after TMEM is allocated, so
// the next kernel can never hold the TMEM that this one waits for.
#pragma once

#include "kernels/generic/watchdog.cuh"
#include "kernels/sm100/gemm/epilogue.cuh"
#include "kernels/sm100/gemm/scales.cuh"
#include "kernels/sm100/gemm/scheduler.cuh"
#include "kernels/sm100/gemm/split_k.cuh"
#include "kernels/sm100/gemm/tile_loader.cuh"

namespace gemmsmith::sm100 {

template <const GemmConfig& config>
DEVICE_INLINE Watchdog watchdog_of(const GemmParams& params) {
    return {shared_of<config>().finished.here(), params.watchdog_ms};
}

template <const GemmConfig& config>
DEVICE_INLINE bool splits(const GemmParams& params) {
    return config.tiling.can_split_k() && params.schedule.split_k > 1;
}

// Waits for all threads of the cluster or of the CTA, and orders their accesses to TMEM too.
DEVICE_INLINE void synchronize(bool whole_cluster) {
    __syncwarp();
    ptx::tmem_fence_before_sync();
    if (whole_cluster) {
        ptx::publish_to_cluster();
    } else {
        __syncthreads();
    }
    ptx::tmem_fence_after_sync();
}

template <const GemmConfig& config>
DEVICE_INLINE void produce(const GemmParams& params, u32 tmem, int role) {
    // The consumers exchange their partial tiles at the cluster's barrier, which counts every warp.
    if (splits<config>(params)) {
        ptx::cluster_arrive();
    }
    if (role == kTileLoader) {
        if (ptx::elect_one()) {
            load_tiles<config>(params);
        }
    } else if (role == kMmaIssuer) {
        if (ptx::elect_one() && rank_in_pair<config>() == 0) {
            issue_mmas<config>(params, tmem);
        }
    } else if (role == kScheduler) {
        schedule_tiles<config>(params);
    } else if (role == kSpare) {
        clear_padding(params);
        watchdog_of<config>(params).watch();
    } else if constexpr (config.scaled()) {
        if (role == kScaleLoader) {
            load_scales<config>(params);
        } else if (role == kScalePreparer) {
            prepare_scales<config>(params);
        }
    }
    if (splits<config>(params)) {
        __syncwarp();
        ptx::cluster_wait();
    }
}

template <const GemmConfig& config>
DEVICE_INLINE void consume(const GemmParams& params, u32 tmem, int warp) {
    AccumulatorReader<config> reader(params, tmem, warp);
    ptx::pdl_wait();
    for_each_tile<config, true>([&](const Tile& tile) {
        Sums<config> sums = reader.read(tile.blocks);
        int end = tile.rows;
        if constexpr (config.tiling.can_split_k()) {
            if (splits<config>(params)) {
                end = reduce_split_k<config>(sums, tile.rows, params.schedule.split_k);
            }
        }
        store_sums<config>(params, tile, sums, end);
        __syncwarp();
    });
    watchdog_of<config>(params).report_finished();
}

template <const GemmConfig& config>
DEVICE_INLINE void gemm(const GemmParams& params) {
    constexpr Tiling kTiling = config.tiling;
    constexpr bool kIsPair = kTiling.ctas == 2;
    const Shared<config>& shared = shared_of<config>();
    const int warp = warp_index();
    const int role = warp - kTiling.consumer_warps();
    if (role == kTileLoader) {
        init_barriers<config>();
        __syncwarp();
    }
    if constexpr (kIsPair) {  // a pair allocates together, so both CTAs must have started
        ptx::cluster_arrive();
        ptx::cluster_wait();
    }
    if (role == kMmaIssuer) {
        ptx::allocate_tmem<kTiling.ctas>(shared_address(&shared.tmem), kTmemColumns);
    }
    synchronize(kIsPair);
    const u32 tmem = ptx::load_shared_32(shared_address(&shared.tmem));

    // No CTA may free its TMEM or exit while another can still reach its memory or its barriers.
    const bool ends_with_cluster = kIsPair || splits<config>(params);
    if (role < 0) {
        if constexpr (kTiling.moves_registers()) {
            ptx::grow_registers<config.consumer_registers()>();
        }
        consume<config>(params, tmem, warp);
        synchronize(ends_with_cluster);
        return;
    }
    if constexpr (kTiling.moves_registers()) {
        ptx::shrink_registers<kProducerRegisters>();
    }
    produce<config>(params, tmem, role);
    synchronize(ends_with_cluster);
    if (role == kMmaIssuer) {
        ptx::free_tmem<kTiling.ctas>(tmem, kTmemColumns);
    }
}

}  // namespace gemmsmith::sm100
