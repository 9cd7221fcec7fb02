#pragma once

#include <cstdint>
#include <functional>

namespace gemmsmith::cpu {

// Costs are counted in multiply-adds. Decoding one value to FP32 takes about as long as this many.
constexpr double kDecodeCost = 32;

// How many threads are worth starting for work of this cost.
int threads_for(double cost);

// Calls `work(worker, task)` once for each task below `tasks`, on up to `workers` threads, the caller's among them.
// Concurrent calls never share a `worker`. `work` must not throw. No thread outlives the call, so a process may
// fork at any time.
void parallel_for(std::int64_t tasks, int workers, const std::function<void(int, std::int64_t)>& work);

}  // namespace gemmsmith::cpu
