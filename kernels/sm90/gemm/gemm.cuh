// The Hopper GEMM: a tile scheduler, a mainloop and an epilogue, joined by the two rings of pipeline.cuh.
//
// A CTA is persistent and warp-specialised. It has four producer warps, and one to three consumer warpgroups:
//
//     scheduler          works out the CTA's tiles and queues them
//     tile loader        fills the pipeline's stages with a and b, by TMA
//     scale loader       adds their scales to the stages, and gathers the rows of a where they are scattered
//     spare              finds the first tile. It then clears padding, gathers or unpacks scales, and is the watchdog
//     dequant warpgroup  only for wide tiles of FP4, which it turns into FP8
//     consumers          run any prologue, multiply, reduce a split K across the cluster, and store
//
// Nothing reads a tensor into the SM, or writes one, before the PDL wait, except b, its scales and the groups' layout
// where those are promised to be constant. The PDL trigger comes after that wait, so the next kernel never overlaps the
// previous one. That order is safe whatever the previous kernel is.
#pragma once

#include "kernels/generic/watchdog.cuh"
#include "kernels/sm90/gemm/fp4_dequantizer.cuh"
#include "kernels/sm90/gemm/fp4_folding_loop.cuh"
#include "kernels/sm90/gemm/fp4_stepwise_loop.cuh"
#include "kernels/sm90/gemm/pipelined_epilogue.cuh"
#include "kernels/sm90/gemm/plain_main_loop.cuh"
#include "kernels/sm90/gemm/prologue.cuh"
#include "kernels/sm90/gemm/scaled_main_loop.cuh"
#include "kernels/sm90/gemm/scheduler.cuh"
#include "kernels/sm90/gemm/split_k.cuh"
#include "kernels/sm90/gemm/step_main_loop.cuh"
#include "kernels/sm90/gemm/step_scale_loader.cuh"
#include "kernels/sm90/gemm/stream_k.cuh"
#include "kernels/sm90/gemm/symmetric_epilogue.cuh"
#include "kernels/sm90/gemm/tile_loader.cuh"
#include "kernels/sm90/padding.cuh"

namespace gemmsmith::sm90 {

enum ProducerWarp { kTileLoader, kScaleLoader, kScheduler, kSpare, kProducerWarps };

// The watchdog waits for the consumers and the tile loader to finish.
DEVICE_INLINE Watchdog watchdog_of(const GemmParams& params) {
    return {barrier_at(control_of(params).finished), params.watchdog_ms};
}

template <const GemmConfig& config>
DEVICE_INLINE bool splits(const GemmParams& params) {
    return config.can_split_k() && params.schedule.split_k > 1;
}

// Initialises the barriers, with one thread of each warp doing a share. All of this is exposed latency when the
// previous kernel leaves no room to start early.
template <const GemmConfig& config>
DEVICE_INLINE void set_up(const GemmParams& params, int warp) {
    constexpr int kConsumerWarps = config.tiling.consumer_warps();
    static_assert(kConsumerWarps <= kMaxConsumerWarps && kTileQueueDepth == 4);
    const Control& control = control_of(params);
    if (warp == kConsumerWarps + kTileLoader && config.schedule != Schedule::kKGroups && params.schedule.k_blocks > 0) {
        ptx::prefetch_map(params.b_edge.first_row == 0 ? params.b_short : params.b);
        if constexpr (config.loads_a_by_tma()) {
            ptx::prefetch_map(params.a_edge.first_row == 0 ? params.a_short : params.a);
        }
    }
    // The last warp may have the first tile to find, which takes longer than any other's share.
    constexpr int kRingWarps = config.threads() / 32 - 1;
    if (warp < kRingWarps) {
        StageRing<config>::template init_barriers<kRingWarps>(params, warp);
    }
    if (config.tiling.dequant_warpgroups > 0 && warp >= kConsumerWarps + kProducerWarps) {
        if (warp == kConsumerWarps + kProducerWarps) {
            barrier_at(control.pass_read).init(kConsumerWarps);
            barrier_at(control.pass_written).init(4);
        }
    } else if (warp >= kConsumerWarps) {
        const int readers = kConsumerWarps + config.finishing_warps() + config.copying_warps() + 1;
        const int unpackers = config.has_step_scales() && params.step_scales.has_packed() ? 1 : 0;
        TileQueue(params).init_barriers(kSpare - (warp - kConsumerWarps), readers + unpackers);
        if (config.uses_first_wave() && warp == kConsumerWarps + kSpare) {
            TileQueue(params).push_first(
                params.first_wave.tile_of(params.schedule, ptx::cluster_index(), ptx::cluster_rank()));
        }
    } else if (splits<config>(params)) {
        barrier_at(control.delivered[warp]).init(1);
    }
    if (warp == kConsumerWarps - 2 && TileCounter<config>::is_used(params)) {
        TileCounter<config>::init_barriers(params);
    }
    if (warp == kConsumerWarps - 1) {
        barrier_at(control.reduction_buffer_free).init(kConsumerWarps * params.schedule.split_k);
        barrier_at(control.finished).init(kConsumerWarps + 1);
    }
    ptx::publish_barriers();
}

// Prefetches the tensor maps that set_up() leaves out, since the first load may not need them.
template <const GemmConfig& config>
DEVICE_INLINE void prefetch_later_maps(const GemmParams& params) {
    if (params.a_edge.bytes > 0) {
        ptx::prefetch_map(params.a_short);
    }
    if (params.b_edge.bytes > 0) {
        ptx::prefetch_map(params.b_short);
    }
    if constexpr (config.loads_c_by_tma()) {
        ptx::prefetch_map(params.c);
    }
    if constexpr (!config.tiling.swap_ab() && config.stores_vectors() && !config.swiglu()) {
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
        if constexpr (config.has_step_scales()) {
            load_step_scales<config>(params);
        } else if constexpr (config.scaled()) {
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
        if constexpr (config.a_gathered) {
            gather_odd_runs<config>(params, watchdog_of(params));
        } else if constexpr (config.has_step_scales()) {
            if (params.step_scales.has_packed()) {
                unpack_step_scales<config>(params, watchdog_of(params));
            }
        }
        watchdog_of(params).watch();
    }
}

template <const GemmConfig& config>
DEVICE_INLINE auto make_stage_reader(const GemmParams& params) {
    if constexpr (config.tiling.dequant_warpgroups > 0) {
        return DequantizedStageReader<config>(params);
    } else if constexpr (config.has_prologue()) {
        return ResidentStageReader<config>(params);
    } else {
        return StageReader<config>(params);
    }
}

template <const GemmConfig& config, typename Mma, typename Stages>
DEVICE_INLINE auto make_main_loop(Stages& stages, const GemmParams& params, int warp) {
    if constexpr (config.has_step_scales()) {
        return StepMainLoop<config, Mma>(stages, warp);
    } else if constexpr (config.folds_in_registers()) {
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
struct Work {
    int blocks;     // of K; negative once the schedule has ended
    bool has_work;  // false if all its rows lie past the edge, which leaves the tensor cores to the others
    Part part;
};

// The loads here are independent, since between two tiles every round trip to shared memory idles the tensor cores. All
// branches around the mainloop go through uniform(). Otherwise ptxas keeps the wgmma descriptors out of uniform
// registers, which costs up to 17%.
template <const GemmConfig& config>
DEVICE_INLINE Work work_of(const Tile& tile, const GemmParams& params, int warp) {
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
    Work work = work_of<config>(queue.peek(), params, warp);
    const auto take_next_tile = [&] {
        queue.pop();
        work = work_of<config>(queue.peek(), params, warp);
    };
    const auto add_residual = [&] {
        if constexpr (config.loads_c_by_tma()) {
            epilogue.aim_at(queue.front());
            epilogue.add_residual(accumulator, stages);
        }
    };
    if constexpr (config.has_prologue()) {
        quantize_rows_of<config>(params, queue.front());
    }

    while (work.blocks >= 0) {
        if (!work.has_work) {
#pragma unroll 1
            for (int block = 0; block < work.blocks + config.c_stages(); block += stages.progress()) {
                const auto stage = stages.acquire();
                stages.look_ahead();
                stages.release(stage);
            }
            if (splits<config>(params)) {
                open_reduction_buffers(params);
            }
            take_next_tile();
        } else if (config.can_split_tail() && work.part != Part::kWhole) {
            if constexpr (config.can_split_tail()) {
                const u32 owned = main_loop.run_subtile(accumulator, work.blocks, work.part);
                add_residual();
                epilogue.store(accumulator, queue.front(), owned);
            }
            take_next_tile();
        } else if constexpr (kTiling.overlaps_epilogue && !config.swiglu()) {
            StreamKPiece<config> piece;
            main_loop.run(accumulator, work.blocks, epilogue, [&] {
                epilogue.aim_at(queue.front());
                if constexpr (config.tiling.streams_k) {
                    piece.aim_at(queue.front(), warp);
                }
                take_next_tile();
            });
            if constexpr (config.loads_c_by_tma()) {
                epilogue.add_residual(accumulator, stages);
            }
            if constexpr (config.tiling.streams_k) {
                if (!piece.complete(params, accumulator)) {
                    epilogue.store_nothing();
                    continue;
                }
            }
            epilogue.store_or_defer(accumulator, work.has_work && work.part == Part::kWhole);
        } else {
            if constexpr (kTiling.swap_ab() && !config.stores_vectors()) {
                epilogue.prefetch_c(queue.front());
            }
            if constexpr (config.has_prologue()) {
                stages.rewind();
            }
            main_loop.run(accumulator, work.blocks, epilogue, [] {});
            u32 owned = ~0U;
            if constexpr (config.can_split_k()) {
                if (params.schedule.split_k > 1) {
                    owned = reduce_split_k(params, accumulator, warp);
                }
            }
            add_residual();
            epilogue.store(accumulator, queue.front(), owned);
            take_next_tile();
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
    __syncwarp();

    // CTAs that multicast need each other's barriers at once. With split-K the producers never do, so they wait last.
    // Every warp both arrives and waits, because the cluster barrier hangs if some warps exit without arriving.
    if (params.schedule.cluster_size() > 1) {
        ptx::cluster_arrive();
    }
    __syncthreads();
    if (params.schedule.multicast != Multicast::kNone || (consumer && splits<config>(params))) {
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
