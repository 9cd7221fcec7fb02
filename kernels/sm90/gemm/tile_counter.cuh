// Hands out tiles at run time, from a counter in the workspace. That evens out tiles of different sizes, and if another
// kernel holds some SMs, the CTAs that start late find little left to do. Which CTA computes a tile changes no result.
//
// A cluster's first tile is fixed, so nothing waits for the counter at the start. Meanwhile the first cluster to
// arrive clears the counter, which saves a memset. A word of the workspace that holds the process's random `key` shows
// that this has happened, and the last cluster to leave wipes the key again, so a graph can be replayed. A cluster only
// ever waits for one that is already running.
#pragma once

#include "kernels/ptx/atomic.cuh"
#include "kernels/sm90/gemm/pipeline.cuh"

namespace gemmsmith::sm90 {

// It is for the whole scheduler warp, which has no register to spare, so it keeps its state in shared memory.
template <const GemmConfig& config, Grouping kGrouping = Grouping::kNone>
class TileCounter {
public:
    DEVICE_INLINE explicit TileCounter(const GemmParams& params) : params_(params) {}

    [[nodiscard]] DEVICE_INLINE static bool is_used(const GemmParams& params) {
        return config.can_count_tiles(kGrouping) && params.counter != nullptr;
    }
    [[nodiscard]] DEVICE_INLINE bool is_used() const { return is_used(params_); }

    // For one thread.
    DEVICE_INLINE static void init_barriers(const GemmParams& params) {
        Control& control = control_of(params);
        control.counter_steps = 0;
        barrier_at(control.tile_wanted).init(1);
        barrier_at(control.position_wanted).init(1);
        barrier_at(control.position_sent).init(1);
    }

    // How many times the grid's clusters have called this before. Both CTAs of a cluster get the same number.
    [[nodiscard]] DEVICE_INLINE u32 take() const {
        Control& control = control_of(params_);
        const ptx::Barrier wanted = barrier_at(control.position_wanted);
        const ptx::Barrier sent = barrier_at(control.position_sent);
        const u32 mailbox = shared_address(&control.position);
        u32 taken = 0;
        join();
        const u32 parity = lane_index() == 0 ? ++control.counter_steps % 2 : 0;
        if (is_leader()) {
            taken = static_cast<u32>(ptx::atomic_add(params_.counter->counts, 1));
            if (params_.schedule.multicast != Multicast::kNone) {
                wanted.wait(parity);
                ptx::send_to_cta(ptx::address_in_cta(mailbox, 1), taken, ptx::address_in_cta(sent.address, 1));
            }
        } else if (lane_index() == 0) {
            sent.arrive_expecting(sizeof(u32));
            ptx::Barrier{ptx::address_in_cta(wanted.address, 0)}.arrive_in_cluster_if(true);
            sent.wait_for_cluster(parity);
            taken = ptx::load_shared_32(mailbox);
        }
        return __shfl_sync(kAllLanes, taken, 0);
    }

    // Returns once the counter is cleared.
    DEVICE_INLINE void join() const {
        u32& steps = control_of(params_).counter_steps;
        if (is_leader() && steps == 0) {
            CounterState& state = *params_.counter;
            ptx::pdl_wait();
            if (ptx::atomic_exchange(state.claimed, params_.workspace_key) != params_.workspace_key) {
                ptx::store_relaxed(state.counts, 0);
                ptx::store_release(state.cleared, params_.workspace_key);
            }
            while (ptx::load_acquire(state.cleared) != params_.workspace_key) {
            }
        }
        if (lane_index() == 0 && steps == 0) {
            steps = 1;
        }
        __syncwarp();
    }

    // Every cluster must join and then leave, even one that had no tile.
    DEVICE_INLINE void leave() const {
        CounterState& state = *params_.counter;
        if (is_leader()) {
            const u64 departed = ptx::atomic_add_in_order(state.counts, u64{1} << 32) >> 32;
            if (departed + 1 == static_cast<u64>(params_.schedule.clusters)) {
                ptx::store_relaxed(state.claimed, 0);
                ptx::store_relaxed(state.cleared, 0);
            }
        }
        __syncwarp();
    }

private:
    DEVICE_INLINE static bool is_leader() { return lane_index() == 0 && ptx::cluster_rank() == 0; }

    const GemmParams& params_;
};

}  // namespace gemmsmith::sm90
