#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <exception>
#include <thread>
#include <vector>

#include "core/os/cores.h"

namespace gemmsmith::cpu {

// Costs are counted in multiply-adds.
constexpr double kDecodeCost = 32;       // of decoding one value to FP32
constexpr double kCostPerThread = 16e6;  // about ten times the cost of starting a thread

inline int threads_for(double cost) {
    const double worthwhile = cost / kCostPerThread;
    return worthwhile < 2 ? 1 : static_cast<int>(std::min<double>(worthwhile, usable_cores()));
}

// Calls `work(worker, task)` once for each task below `tasks`, on up to `workers` threads, the caller's among them.
// Concurrent calls never share a `worker`. `work` must not throw. No thread outlives the call, so a process may fork at
// any time.
void parallel_for(std::int64_t tasks, int workers, const auto& work) {
    std::atomic<std::int64_t> next = 0;
    const auto take_tasks = [&](int worker) {
        for (std::int64_t task = next++; task < tasks; task = next++) {
            work(worker, task);
        }
    };
    std::vector<std::jthread> threads;
    try {
        for (int worker = 1; worker < workers; ++worker) {
            threads.emplace_back(take_tasks, worker);
        }
    } catch (const std::exception&) {
        // The system has no more threads to give, and those that started do all the work.
    }
    take_tasks(0);
}

}  // namespace gemmsmith::cpu
