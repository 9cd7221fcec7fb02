// Scans and reductions over a list, which a converged warp runs 32 items at a time. Every lane gets the result.
#pragma once

#include "kernels/common/schedule/group_schedules.h"
#include "kernels/ptx/memory.cuh"

namespace gemmsmith {

// The inclusive prefix sum over the warp's lanes.
template <typename T>
DEVICE_INLINE T running_sum(T value) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
        const T earlier = __shfl_up_sync(kAllLanes, value, distance);
        value += lane_index() >= distance ? earlier : 0;
    }
    return value;
}

struct WarpLanes {
    template <typename T>
    DEVICE_INLINE static T load(const T& from) {
        return ptx::load_global(from);
    }

    template <typename Item>
    DEVICE_INLINE static i64 sum(int count, const Item& item) {
        i64 total = 0;
#pragma unroll 1
        for (int i = lane_index(); i < count; i += 32) {
            total += item(i);
        }
#pragma unroll
        for (int distance = 16; distance > 0; distance /= 2) {
            total += __shfl_xor_sync(kAllLanes, total, distance);
        }
        return total;
    }

    // A bit for each of at most 32 items that passes.
    template <typename Test>
    DEVICE_INLINE static u32 mask(int count, const Test& passes) {
        return __ballot_sync(kAllLanes, lane_index() < count && passes(lane_index()));
    }

    DEVICE_INLINE static int lowest_bit(u32 mask) {
        return __ffs(static_cast<int>(mask)) - 1;
    }
    DEVICE_INLINE static int highest_bit(u32 mask) {
        return 31 - __clz(static_cast<int>(mask));
    }

    // How many items pass before the first that does not. Four loads are in flight at a time.
    template <typename Test>
    DEVICE_INLINE static int count_leading(int count, const Test& passes) {
#pragma unroll 1
        for (int first = 0; first < count; first += 128) {
            int failed = count;
#pragma unroll
            for (int round = 3; round >= 0; --round) {
                const int i = smaller(first + 32 * round + lane_index(), count - 1);
                failed = passes(i) ? failed : i;
            }
            failed = __reduce_min_sync(kAllLanes, failed);
            if (failed < count) {
                return failed;
            }
        }
        return count;
    }

    // The leading items whose sum is within the budget, which is below 2^31 like each item.
    template <typename Item>
    DEVICE_INLINE static Skipped skip_within(int count, u32 budget, const Item& item) {
        Skipped skipped{0, 0};
#pragma unroll 1
        for (int first = 0; first < count && skipped.count == first; first += 32) {
            const bool inside = first + lane_index() < count;
            const u64 total = running_sum<u64>(inside ? item(first + lane_index()) : 0);
            const bool within = inside && total <= budget - skipped.sum;
            skipped.count += __popc(__ballot_sync(kAllLanes, within));
            skipped.sum += __reduce_max_sync(kAllLanes, within ? static_cast<u32>(total) : 0);
        }
        return skipped;
    }
};

}  // namespace gemmsmith
