// The Hopper GEMM: a schedule, a main loop and an epilogue, joined by the rings of pipeline.cuh.
//
// A block is persistent, and has one to three consumer warpgroups and four producer warps:
//
//     scheduler      works out the block's tiles and queues them
//     tile loader    fills stages with a and b through the copy engine
//     scale loader   adds their scales to the stages
//     spare          clears the padding between groups, and is the watchdog when one is asked for
//     expander       a further warpgroup, which turns a wide tile of FP4 into FP8
//     consumers      multiply, add up a split K across the cluster, and store
//
// Nothing reads a tensor into the SM, or writes one, before pdl_wait, but for b and the groups' layout
// where those are promised to be constant. The next kernel is let in only after that wait, so it never overlaps our
// predecessor.
#pragma once

#include "kernels/sm90/gemm/fp4_dequantizer.cuh"
#include "kernels/sm90/gemm/fp4_folding_loop.cuh"
#include "kernels/sm90/gemm/fp4_stepwise_loop.cuh"
#include "kernels/sm90/gemm/padding.cuh"
#include "kernels/sm90/gemm/pipelined_epilogue.cuh"
#include "kernels/sm90/gemm/plain_main_loop.cuh"
#include "kernels/sm90/gemm/scaled_main_loop.cuh"
#include "kernels/sm90/gemm/scheduler.cuh"
#include "kernels/sm90/gemm/split_k.cuh"
#include "kernels/sm90/gemm/symmetric_epilogue.cuh"
#include "kernels/sm90/gemm/tile_loader.cuh"
#include "kernels/sm90/watchdog.cuh"

namespace gemmsmith::sm90 {

enum ProducerWarp { kTileLoader, kScaleLoader, kScheduler, kSpare, kProducerWarps };

// It watches the consumers and the tile loader.
DEVICE_INLINE Watchdog watchdog_of(const GemmParams& params) {
    return {barrier_at(control_of(params).finished), params.watchdog_ms};
}

template <const GemmConfig& config>
DEVICE_INLINE bool splits(const GemmParams& params) {
    return config.can_split_k() && params.schedule.split_k > 1;
}

// One thread of each warp does a share. When the previous kernel leaves no room to start early, this is all latency.
template <const GemmConfig& config>
DEVICE_INLINE void set_up(const GemmParams& params, int warp) {
    constexpr int kConsumerWarps = config.tiling.consumer_warps();
    static_assert(kConsumerWarps <= kMaxConsumerWarps && kTileQueueDepth == 4);
    const Control& control = control_of(params);
    if (warp == kConsumerWarps + kTileLoader && config.schedule != Schedule::kKGroups && params.schedule.k_blocks > 0) {
        ptx::prefetch_map(params.b_edge.first_row == 0 ? params.b_short : params.b);
        ptx::prefetch_map(params.a_edge.first_row == 0 ? params.a_short : params.a);
    }
    StageRing<config>::init_barriers(params, warp);
    if (config.tiling.dequant_warpgroups > 0 && warp >= kConsumerWarps + kProducerWarps) {
        if (warp == kConsumerWarps + kProducerWarps) {
            barrier_at(control.pass_read).init(kConsumerWarps);
            barrier_at(control.pass_written).init(4);
        }
    } else if (warp >= kConsumerWarps) {
        const int readers = kConsumerWarps + 4 * config.tiling.dequant_warpgroups + (config.scaled() ? 2 : 1);
        TileQueue(params).init_barriers(warp - kConsumerWarps, readers);
    } else if (splits<config>(params)) {
        barrier_at(control.delivered[warp]).init(1);
    }
    if (warp == kConsumerWarps - 1) {
        barrier_at(control.reduction_buffer_free).init(kConsumerWarps * params.schedule.split_k);
        barrier_at(control.finished).init(kConsumerWarps + 1);
    }
    ptx::publish_barriers();
}

// Those that the first load may not need.
template <const GemmConfig& config>
DEVICE_INLINE void prefetch_later_maps(const GemmParams& params) {
    if (params.a_edge.bytes > 0) {
        ptx::prefetch_map(params.a_short);
    }
    if (params.b_edge.bytes > 0) {
        ptx::prefetch_map(params.b_short);
    }
    if constexpr (!config.tiling.swap_ab() && config.store == Store::kVectors && !config.swiglu()) {
        constexpr int kRowBytes = config.tiling.n() * config.d_bytes();
        if constexpr (kRowBytes >= kBlockBytes) {
            ptx::prefetch_map(params.d);
        }
        if constexpr (kRowBytes % kBlockBytes != 0) {
            ptx::prefetch_map(params.d_tail);
        }
    }
}

template <const GemmConfig& config>
DEVICE_INLINE void produce(const GemmParams& params, int role) {
    if (role == kTileLoader) {
        if (ptx::elect_one()) {
            TileLoader<config>(params).run();
        }
        __syncwarp();
        watchdog_of(params).report_finished();
    } else if (role == kScaleLoader) {
        if constexpr (config.scaled()) {
            load_scales<config>(params);
        }
    } else if (role == kScheduler) {
        schedule_tiles<config>(params);
    } else {
        if (ptx::elect_one()) {
            prefetch_later_maps<config>(params);
        }
        __syncwarp();
        if constexpr (config.has_padding()) {
            if (!params.clears_padding_last) {
                clear_padding<config>(params, 0, 1);
            }
        }
        watchdog_of(params).watch();
    }
}

template <const GemmConfig& config>
DEVICE_INLINE auto make_stage_reader(const GemmParams& params) {
    if constexpr (config.tiling.dequant_warpgroups > 0) {
        return DequantizedStageReader<config>(params);
    } else {
        return StageReader<config>(params);
    }
}

template <const GemmConfig& config, typename Mma, typename Stages>
DEVICE_INLINE auto make_main_loop(Stages& stages, const GemmParams& params, int warp) {
    if constexpr (config.folds_in_registers()) {
        return Fp4FoldingLoop<config, Mma>(stages, params, warp);
    } else if constexpr (config.fp4() && config.tiling.swap_ab()) {
        return Fp4StepwiseLoop<config, Mma>(stages, params, warp);
    } else if constexpr (config.scaled()) {
        return ScaledMainLoop<config, Mma, Stages>(stages, warp);
    } else {
        return PlainMainLoop<config, Mma>(stages, warp);
    }
}

template <const GemmConfig& config>
DEVICE_INLINE auto make_epilogue(const GemmParams& params, int warp) {
    if constexpr (config.tiling.swap_ab()) {
        return SwapABEpilogue<config>(params, warp, params.layout.staging);
    } else if constexpr (config.swiglu()) {
        return SwigluEpilogue<config>(params, warp);
    } else if constexpr (config.pipelines_epilogue()) {
        return PipelinedEpilogue<config>(params, warp);
    } else if constexpr (config.schedule == Schedule::kSymmetric) {
        return SymmetricEpilogue<config>(params, warp);
    } else {
        return WideEpilogue<config>(params, warp);
    }
}

// What a tile asks of one consumer warpgroup.
struct Job {
    int blocks;     // negative once the schedule has ended
    bool has_work;  // a warpgroup whose rows all lie past the edge leaves the tensor cores to the others
    Part part;
};

// Its loads do not wait for each other: between two tiles, every trip to shared memory idles the tensor cores.
template <const GemmConfig& config>
DEVICE_INLINE Job job_of(const Tile& tile, const GemmParams& params, int warp) {
    const int rows = tile.rows - (config.tiling.swap_ab() ? 0 : first_left_row(config.tiling, warp / 4 * 4));
    const int columns = params.schedule.n - tile.column;
    const Part part = config.can_split_tail() ? static_cast<Part>(uniform(static_cast<int>(tile.part))) : Part::kWhole;
    return {uniform(tile.blocks), uniform(smaller(rows, columns) > 0), part};
}

template <const GemmConfig& config, typename Mma>
DEVICE_INLINE void consume(const GemmParams& params, int warp) {
    constexpr Tiling kTiling = config.tiling;
    TileQueue queue(params);
    auto stages = make_stage_reader<config>(params);
    auto main_loop = make_main_loop<config, Mma>(stages, params, warp);
    auto epilogue = make_epilogue<config>(params, warp);
    Accumulator<config> accumulator;

    ptx::pdl_wait();
    Job job = job_of<config>(queue.peek(), params, warp);
    const auto take_next_job = [&] {
        queue.pop();
        job = job_of<config>(queue.peek(), params, warp);
    };

    while (job.blocks >= 0) {
        if (!job.has_work) {
#pragma unroll 1
            for (int block = 0; block < job.blocks; block += stages.progress()) {
                const auto stage = stages.acquire();
                stages.look_ahead();
                stages.release(stage);
            }
            if (splits<config>(params)) {
                open_reduction_buffers(params);
            }
            take_next_job();
        } else if (config.can_split_tail() && job.part != Part::kWhole) {
            if constexpr (config.can_split_tail()) {
                const u32 owned = main_loop.run_subtile(accumulator, job.blocks, job.part);
                epilogue.store(accumulator, queue.front(), owned);
            }
            take_next_job();
        } else if constexpr (kTiling.overlaps_epilogue && !config.swiglu()) {
            main_loop.run(accumulator, job.blocks, epilogue, [&] {
                epilogue.aim_at(queue.front());
                take_next_job();
            });
            epilogue.store_or_defer(accumulator, job.has_work && job.part == Part::kWhole);
        } else {
            main_loop.run(accumulator, job.blocks, epilogue, [] {});
            u32 owned = ~0U;
            if constexpr (config.can_split_k()) {
                if (params.schedule.split_k > 1) {
                    owned = reduce_split_k(params, accumulator, warp);
                }
            }
            epilogue.store(accumulator, queue.front(), owned);
            take_next_job();
        }
    }
    if constexpr (config.has_padding()) {
        if (params.clears_padding_last) {
            clear_padding<config>(params, warp, kTiling.consumer_warps());
        }
    }
    epilogue.finish();
    watchdog_of(params).report_finished();
}

template <const GemmConfig& config, typename Mma>
DEVICE_INLINE void gemm(const GemmParams& params) {
    constexpr Tiling kTiling = config.tiling;
    const int warp = warp_index();
    const bool consumer = warp < kTiling.consumer_warps();
    if (ptx::elect_one()) {
        set_up<config>(params, warp);
    }
    __syncthreads();

    // A pair must see each other's barriers at once. A split needs them only at the end, and waits there. Every warp
    // both arrives and waits, because the cluster barrier hangs if some warps exit without arriving.
    if (params.schedule.cluster_size() > 1) {
        ptx::cluster_arrive();
    }
    if (params.schedule.multicast != Multicast::kNone) {
        ptx::cluster_wait();
    }

    if (consumer) {
        ptx::grow_registers<kTiling.registers().consumer>();
        consume<config, Mma>(params, warp);
        return;
    }
    if (kTiling.dequant_warpgroups == 0 || warp < kTiling.consumer_warps() + kProducerWarps) {
        ptx::shrink_registers<kTiling.registers().producer>();
        produce<config>(params, warp - kTiling.consumer_warps());
    } else if constexpr (kTiling.dequant_warpgroups > 0) {
        ptx::shrink_registers<RegisterBudget::kDequant>();
        Fp4Dequantizer<config>(params).run();
    }
    if (splits<config>(params)) {
        __syncwarp();
        ptx::cluster_wait();
    }
}

}  // namespace gemmsmith::sm90
