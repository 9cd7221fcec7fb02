#pragma once

#include <bit>
#include <cmath>
#include <initializer_list>
#include <random>

#include "kernels/common/schedule/group_schedules.h"
#include "launch/known_gpus.h"

namespace gemmsmith::testing {

// What kernels/ptx/lanes.cuh does with a warp.
struct LoopLanes {
    template <typename T>
    static T load(const T& from) {
        return from;
    }

    template <typename Item>
    static i64 sum(int count, const Item& item) {
        i64 total = 0;
        for (int i = 0; i < count; ++i) {
            total += item(i);
        }
        return total;
    }

    template <typename Test>
    static u32 mask(int count, const Test& passes) {
        u32 bits = 0;
        for (int i = 0; i < count; ++i) {
            bits |= passes(i) ? 1U << i : 0;
        }
        return bits;
    }

    static int lowest_bit(u32 mask) { return std::countr_zero(mask); }
    static int highest_bit(u32 mask) { return 31 - std::countl_zero(mask); }

    template <typename Test>
    static int count_leading(int count, const Test& passes) {
        int leading = 0;
        while (leading < count && passes(leading)) {
            ++leading;
        }
        return leading;
    }

    template <typename Item>
    static Skipped skip_within(int count, u32 budget, const Item& item) {
        Skipped skipped{0, 0};
        while (skipped.count < count && item(skipped.count) <= budget - skipped.sum) {
            skipped.sum += item(skipped.count++);
        }
        return skipped;
    }
};

class Random {
public:
    explicit Random(unsigned seed) : engine_(seed) {}

    int between(int least, int most) { return std::uniform_int_distribution(least, most)(engine_); }

    // From 1 to `most`, with every order of magnitude equally likely.
    int size(int most) {
        return static_cast<int>(std::exp(std::uniform_real_distribution(0.0, std::log(most + 0.5))(engine_)));
    }

    template <typename T>
    T one_of(std::initializer_list<T> values) {
        return values.begin()[between(0, static_cast<int>(values.size()) - 1)];
    }

private:
    std::mt19937 engine_;
};

// A Hopper GPU with this many SMs, in GPCs of up to 18.
inline Gpu gpu_with(int sms) {
    Gpu gpu = launch::known_gpu("h100");
    gpu.sms = sms;
    for (int size = 1; size <= kMaxClusterSize; ++size) {
        gpu.cluster_capacity.at(size) = sms / 18 * (18 / size) + sms % 18 / size;
    }
    return gpu;
}

}  // namespace gemmsmith::testing
