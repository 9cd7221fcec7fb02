// Adds the two partial sums of a tile that stream-K has cut (kernels/common/schedule/stream_k.h), warp by warp.
//
// The first warp to finish leaves its sum in the workspace and sets a flag. The second adds that sum to its own, clears
// the flag for a graph's next replay, and stores the result. Nobody waits, so the CTAs need not all be resident. A flag
// is set when it holds the process's random key, so the workspace needs no memset.
#pragma once

#include "kernels/ptx/atomic.cuh"
#include "kernels/ptx/memory.cuh"
#include "kernels/sm90/gemm/accumulator.cuh"
#include "kernels/sm90/gemm/pipeline.cuh"

namespace gemmsmith::sm90 {

// Which partial sum a tile's work is, if any. It fits one uniform register, and outlives the tile's slot in the queue.
template <const GemmConfig& config>
class StreamKPiece {
public:
    DEVICE_INLINE void aim_at(const Tile& tile, int warp) {
        const int slot = 2 * (tile.cut * config.tiling.consumer_warps() + warp) + (tile.part == Part::kTail);
        slot_ = uniform(tile.part == Part::kWhole ? -1 : slot);
    }

    // Returns whether the accumulator holds the whole sum, and so is this warp's to store.
    DEVICE_INLINE bool complete(const GemmParams& params, Accumulator<config>& accumulator) const {
        return slot_ < 0 || meet(params, accumulator);
    }

private:
    static constexpr int kValues = config.tiling.n() / 2;
    static constexpr int kValueBytes = 32 * sizeof(float);  // one from each lane
    static constexpr int kValuesInFlight = config.scaled() ? 64 : 32;

    DEVICE_INLINE bool meet(const GemmParams& params, Accumulator<config>& accumulator) const {
        u64& flag = params.stream_k.flags[slot_ / 2];
        // A head nearly always ends first, so only a tail looks before it writes.
        if (slot_ % 2 == 0 || !uniform(ptx::load_acquire(flag) == params.workspace_key)) {
            write(sums_at(params, slot_), accumulator);
            __syncwarp();
            const u64 old = lane_index() == 0 ? ptx::atomic_exchange_in_order(flag, params.workspace_key) : 0;
            if (uniform(old != params.workspace_key)) {
                return false;
            }
        }
        __syncwarp();
        add(sums_at(params, slot_ ^ 1), accumulator);
        if (lane_index() == 0) {
            ptx::store_relaxed(flag, 0);
        }
        __syncwarp();
        return true;
    }

    DEVICE_INLINE static u8* sums_at(const GemmParams& params, int slot) {
        return params.stream_k.sums + (slot * kValues * kValueBytes + 16 * lane_index());
    }

    DEVICE_INLINE static void write(u8* to, const Accumulator<config>& accumulator) {
        const auto bits = [&](int i) { return __float_as_uint(detached(accumulator.values[0][i])); };
#pragma unroll
        for (int i = 0; i < kValues; i += 4) {
            ptx::store_global_128(to + i * kValueBytes, {bits(i), bits(i + 1), bits(i + 2), bits(i + 3)});
        }
    }

    DEVICE_INLINE static void add(const u8* from, Accumulator<config>& accumulator) {
        static_assert(config.tiling.left_parts == 1 && kValues % kValuesInFlight == 0);
#pragma unroll
        for (int first = 0; first < kValues; first += kValuesInFlight) {
            uint4 vectors[kValuesInFlight / 4];
#pragma unroll
            for (int i = 0; i < kValuesInFlight; i += 4) {
                vectors[i / 4] = ptx::load_global_128(from + (first + i) * kValueBytes);
            }
            float* sum = accumulator.values[0] + first;
#pragma unroll
            for (const uint4& vector : vectors) {
                *sum++ += __uint_as_float(vector.x);
                *sum++ += __uint_as_float(vector.y);
                *sum++ += __uint_as_float(vector.z);
                *sum++ += __uint_as_float(vector.w);
            }
        }
    }

    int slot_ = -1;  // two for each warp of each cut tile, the head's and then the tail's
};

}  // namespace gemmsmith::sm90
