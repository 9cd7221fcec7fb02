#pragma once

#include <array>
#include <cstdint>
#include <string>

namespace gemmsmith {

constexpr int kMaxClusterSize = 8;

// What the planner knows about a GPU. Nothing is decided by `name`, which cloud providers often change.
struct Gpu {
    std::string name;
    int major = 0;  // compute capability
    int minor = 0;
    int sms = 0;
    int shared_bytes_per_cta = 0;
    std::int64_t l2_bytes = 0;
    double memory_bytes_per_us = 0;  // the peak, from the memory clock and the bus width
    // How many clusters of each size run at once with one CTA on each SM. A cluster must fit in one GPC.
    std::array<int, kMaxClusterSize + 1> cluster_capacity{};
};

}  // namespace gemmsmith
