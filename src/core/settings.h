// Process-wide settings and counters. Any thread may read or change them.
#pragma once

#include <atomic>
#include <cstdint>

namespace gemmsmith {

// Callers' values are checked in ops/settings.h.
struct Settings {
    std::atomic<int> sm_limit = 0;  // 0 means every SM
    std::atomic<bool> pdl = true;
    std::atomic<bool> deterministic = false;
    std::atomic<bool> compiles_only = false;  // kernels are loaded but not launched, for a server's warm-up
    std::atomic<int> tensor_core_percent = 100;
    std::atomic<int> tile_multiple_m = 1;
    std::atomic<int> tile_multiple_n = 1;
    std::atomic<int> contiguous_alignment = 128;
};

struct Counters {
    std::atomic<std::int64_t> compiled = 0;    // kernels that NVRTC compiled
    std::atomic<std::int64_t> compile_us = 0;  // the time that took, summed over threads
    std::atomic<std::int64_t> cache_hits = 0;  // kernels read from the disk cache
    std::atomic<std::int64_t> loaded = 0;      // kernels handed to the driver
    std::atomic<std::int64_t> launches = 0;
    std::atomic<std::int64_t> workspace_bytes = 0;  // requested in all
    std::atomic<std::int64_t> cpu_calls = 0;
};

inline constinit Settings settings;
inline constinit Counters counters;

}  // namespace gemmsmith
