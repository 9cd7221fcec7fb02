// d = a * transpose(b) for a BF16 a and a short FP32 b, and the sum of squares of each row of a, in one pass over a.
//
// A cluster takes one tile of one split at a time, and divides the split's K among its CTAs (cluster split-K). All
// threads copy into a ring of stages with cp.async, several stages ahead: loads into registers would need L1 for all
// that is in flight, and our kernels leave little L1. Each warp multiplies up to 32 rows by 32 of K from every stage,
// so the warps along M share one copy of b. The accumulators of the warps, and then of the CTAs, are added in a fixed
// order. On a GPU without clusters, one CTA takes a whole split.
#pragma once

#include "kernels/generic/prenorm/params.h"
#include "kernels/generic/prenorm/staged_rows.cuh"
#include "kernels/ptx/control.cuh"
#include "kernels/ptx/mma.cuh"
#include "kernels/ptx/staging.cuh"

namespace gemmsmith::generic {

// The ring of stages. Once it has drained, it holds the warps' accumulators.
extern __shared__ __align__(128) float prenorm_memory[];

template <const PrenormConfig& config>
using StagedA = StagedRows<config.rows, config.depth(), 2>;

template <const PrenormConfig& config>
using StagedB = StagedRows<config.columns, config.depth(), 4>;

// A thread's part of the tile.
template <const PrenormConfig& config>
struct PrenormPlace {
    u32 thread = opaque(threadIdx.x);  // or ptxas keeps what depends on it from one tile to the next, and spills

    [[nodiscard]] DEVICE_INLINE int lane() const { return static_cast<int>(thread % 32); }
    [[nodiscard]] DEVICE_INLINE int k_part() const { return static_cast<int>(thread / 32 % config.warps_along_k()); }
    [[nodiscard]] DEVICE_INLINE int first_element() const { return k_part() * PrenormConfig::kWarpDepth; }
    [[nodiscard]] DEVICE_INLINE int first_row() const {
        return static_cast<int>(thread / 32 / config.warps_along_k()) * config.warp_rows();
    }
};

// One warp's accumulators, in fragments of 16 rows by 8 columns.
template <const PrenormConfig& config>
class PrenormAccumulator {
public:
    DEVICE_INLINE PrenormAccumulator(u32 ring, const PrenormPlace<config>& place)
        : a_(ring, place.first_row(), place.first_element(), place.lane()),
          b_(ring + config.a_bytes(), 0, place.first_element(), place.lane()) {}

    // The order within K is free as long as a and b agree, so a lane takes eight adjacent elements, two for each mma.
    DEVICE_INLINE void add_stage(u32 stage) {
        u32 a[kDown][4][4];
#pragma unroll
        for (int i = 0; i < kDown; ++i) {
            read_a(a[i], stage, i);
        }
#pragma unroll
        for (int j = 0; j < kAcross; ++j) {
            u32 b[8];
            b_.read(b, stage, 8 * j);
#pragma unroll
            for (u32& value : b) {
                value = ptx::round_to_tf32(value);
            }
#pragma unroll
            for (int i = 0; i < kDown; ++i) {
                multiply_and_promote(d_[i][j], a[i], b);
            }
        }
    }

    // Writes the accumulators to shared memory, where each warp along K has its own copy of the tile's totals.
    DEVICE_INLINE void write_totals() const {
        const PrenormPlace<config> place;
        const int quarter = place.lane() % 4;
        float* first = prenorm_memory + place.k_part() * config.totals() +
                       (place.first_row() + place.lane() / 4) * config.totals_pitch();
#pragma unroll
        for (int i = 0; i < kDown; ++i) {
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                float* row = first + (16 * i + 8 * half) * config.totals_pitch();
#pragma unroll
                for (int j = 0; j < kAcross; ++j) {
                    row[8 * j + 2 * quarter] = d_[i][j][2 * half];
                    row[8 * j + 2 * quarter + 1] = d_[i][j][2 * half + 1];
                }
                float squares = squares_[i][half];
                squares += __shfl_xor_sync(kAllLanes, squares, 1);
                squares += __shfl_xor_sync(kAllLanes, squares, 2);
                if (quarter == 0) {
                    row[config.columns] = squares;
                }
            }
        }
    }

private:
    static constexpr int kDown = config.warp_rows() / 16;
    static constexpr int kAcross = config.columns / 8;

    // Widens a fragment's rows into the operands of four mma, and adds up their squares.
    DEVICE_INLINE void read_a(u32 (&a)[4][4], u32 stage, int fragment) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            u32 pairs[4];
            a_.read(pairs, stage, 16 * fragment + 8 * half);
#pragma unroll
            for (int i = 0; i < 8; ++i) {
                const u32 bits = i % 2 == 0 ? pairs[i / 2] << 16 : pairs[i / 2] & 0xffff0000;
                const float value = __uint_as_float(bits);
                a[i / 2][half + 2 * (i % 2)] = bits;
                squares_[fragment][half] = __fmaf_rn(value, value, squares_[fragment][half]);
            }
        }
    }

    // Tensor cores truncate as they add, so they sum only one stage, which is then promoted into the accumulator.
    DEVICE_INLINE static void multiply_and_promote(float (&accumulator)[4], const u32 (&a)[4][4], const u32 (&b)[8]) {
        float partials[4] = {};
#pragma unroll
        for (int pair = 0; pair < 4; ++pair) {
            ptx::multiply<DType::kFP32>(partials, a[pair], {b[2 * pair], b[2 * pair + 1]});
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            accumulator[i] += partials[i];
        }
    }

    typename StagedA<config>::Reader a_;
    typename StagedB<config>::Reader b_;
    float d_[kDown][kAcross][4] = {};
    float squares_[kDown][2] = {};
};

struct PrenormTile {
    int row;
    int column;
    int split;
};

// Leaves the warps' totals for the range `k` in shared memory.
template <const PrenormConfig& config>
DEVICE_INLINE void mainloop(const PrenormParams& params, const PrenormTile& tile, Span k) {
    constexpr int kAhead = config.stages() - 1;
    const u32 ring = shared_address(prenorm_memory);
    typename StagedA<config>::Writer a(ring, params.a, params.m, tile.row, k.first);
    typename StagedB<config>::Writer b(ring + config.a_bytes(), params.b, params.n, tile.column, k.first);
    PrenormAccumulator<config> accumulator(ring, PrenormPlace<config>{});
    u32 stage = 0;
    int unfetched = k.length;
    const auto fetch = [&] {
        if (unfetched > 0) {
            a.fill(stage, params.a, unfetched);
            b.fill(stage, params.b, unfetched);
        }
        ptx::close_copy_group();
        unfetched -= config.depth();
        stage = stage == kAhead * config.stage_bytes() ? 0 : stage + config.stage_bytes();
    };
#pragma unroll 1
    for (int step = 0; step < kAhead; ++step) {
        fetch();
    }
#pragma unroll 1
    while (unfetched + kAhead * config.depth() > 0) {
        ptx::wait_for_copy_groups<kAhead - 1>();
        __syncthreads();  // the oldest stage has landed, and every warp is done with the one before it
        fetch();
        __syncwarp();
        accumulator.add_stage(stage);  // the next to be filled is the oldest
    }
    __syncthreads();
    accumulator.write_totals();
    __syncthreads();
}

template <const PrenormConfig& config>
DEVICE_INLINE void store_total(const PrenormParams& params, const PrenormTile& tile, int index, float total) {
    const int row = tile.row + index / config.totals_pitch();
    const int column = index % config.totals_pitch();
    if (column == config.columns) {
        if (tile.column == 0) {
            *reinterpret_cast<float*>(params.squares.at(tile.split, row)) = total;
        }
    } else if (tile.column + column < params.n) {
        reinterpret_cast<float*>(params.d.at(tile.split, row, 0))[tile.column + column] = total;
    }
}

DEVICE_INLINE float sum_over_cluster(const float& total, int cluster) {
    constexpr int kLargestCluster = 8;
    float totals[kLargestCluster] = {};
#pragma unroll
    for (int rank = 0; rank < kLargestCluster; ++rank) {
        if (rank < cluster) {
            totals[rank] = ptx::load_from_cta(ptx::address_in_cta(shared_address(&total), rank));
        }
    }
    float sum = 0;
#pragma unroll
    for (const float part : totals) {
        sum += part;
    }
    return sum;
}

template <const PrenormConfig& config>
DEVICE_INLINE void store_cluster_totals(const PrenormParams& params, const PrenormTile& tile, int thread, int count) {
    constexpr int kThreads = PrenormConfig::kThreads;
    __syncwarp();
    ptx::publish_to_cluster();
#pragma unroll 1
    for (int index = ptx::cluster_rank() * kThreads + thread; index < count; index += params.grid.cluster * kThreads) {
        store_total<config>(params, tile, index, sum_over_cluster(prenorm_memory[index], params.grid.cluster));
    }
    __syncwarp();
    ptx::cluster_arrive();
    ptx::cluster_wait();
}

// When it returns, no thread of the cluster still reads this CTA's shared memory.
template <const PrenormConfig& config>
DEVICE_INLINE void reduce_and_store(const PrenormParams& params, const PrenormTile& tile) {
    constexpr int kThreads = PrenormConfig::kThreads;
    const int thread = static_cast<int>(opaque(threadIdx.x));
    const int count = smaller(config.rows, params.m - tile.row) * config.totals_pitch();
#pragma unroll 1
    for (int index = thread; index < count; index += kThreads) {
        float total = 0;
#pragma unroll
        for (int part = 0; part < config.warps_along_k(); ++part) {
            total += prenorm_memory[part * config.totals() + index];
        }
        if (!config.has_clusters || params.grid.cluster == 1) {
            store_total<config>(params, tile, index, total);
        } else {
            prenorm_memory[index] = total;
        }
    }
    if constexpr (config.has_clusters) {
        if (params.grid.cluster > 1) {
            store_cluster_totals<config>(params, tile, thread, count);
            return;
        }
    }
    __syncthreads();
}

template <const PrenormConfig& config>
DEVICE_INLINE void prenorm(const PrenormParams& params) {
    static_assert(config.stages() >= 3 && 4 * config.warps_along_k() * config.totals() <= config.shared_bytes());
    ptx::pdl_wait_then_trigger(params.grid.pdl_trigger);
    u32 cluster = blockIdx.x;
    int rank = 0;
    if constexpr (config.has_clusters) {
        cluster = ptx::cluster_index();
        rank = ptx::cluster_rank();
    }
    // Tiles that read the same rows of a have consecutive indices, so that a hits in L2.
    for (u32 index = cluster; index < static_cast<u32>(params.grid.tiles); index += params.grid.clusters) {
        const u32 line = index / params.grid.tiles_across;
        const PrenormTile tile{.row = static_cast<int>(line / params.splits) * config.rows,
                               .column = static_cast<int>(index % params.grid.tiles_across) * config.columns,
                               .split = static_cast<int>(line % params.splits)};
        const Span split = params.split_runs.of(tile.split);
        const int skipped = smaller(rank * params.grid.k_per_cta, split.length);
        mainloop<config>(params, tile, {split.first + skipped, smaller(params.grid.k_per_cta, split.length - skipped)});
        reduce_and_store<config>(params, tile);
    }
}

}  // namespace gemmsmith::generic
