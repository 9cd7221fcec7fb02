#pragma once

#include <cstdint>
#include <functional>

namespace gemmsmith::cpu {

// Calls `work(worker, task)` once for each task below `tasks`, on up to `workers` threads, the caller's among them.
// No two calls at once have the same `worker`. `work` must not throw. No thread outlives the call, so a process may
// fork at any time.
void parallel_for(std::int64_t tasks, int workers, const std::function<void(int, std::int64_t)>& work);

}  // namespace gemmsmith::cpu
