#pragma once

#include "kernels/common/schedule/group_schedules.h"

namespace gemmsmith::cpu {

// The `Lanes` of the code that host and device share: a serial form of WarpLanes (kernels/ptx/lanes.cuh).
struct OneLane {
    static int load(const int& from) { return from; }

    template <typename Item>
    static i64 sum(int count, const Item& item) {
        i64 total = 0;
        for (int index = 0; index < count; ++index) {
            total += item(index);
        }
        return total;
    }

    template <typename Item>
    static Skipped skip_within(int count, u32 budget, const Item& item) {
        Skipped skipped{.count = 0, .sum = 0};
        while (skipped.count < count && item(skipped.count) <= budget - skipped.sum) {
            skipped.sum += item(skipped.count);
            ++skipped.count;
        }
        return skipped;
    }
};

}  // namespace gemmsmith::cpu
