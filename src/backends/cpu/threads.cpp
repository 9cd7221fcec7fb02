#include "backends/cpu/threads.h"

#include <algorithm>
#include <atomic>
#include <exception>
#include <thread>
#include <vector>

#include "core/os/cores.h"

namespace gemmsmith::cpu {

int threads_for(double cost) {
    constexpr double kCostPerThread = 16e6;  // about ten times the cost of starting one
    const double worthwhile = cost / kCostPerThread;
    return worthwhile < 2 ? 1 : static_cast<int>(std::min<double>(worthwhile, usable_cores()));
}

void parallel_for(std::int64_t tasks, int workers, const std::function<void(int, std::int64_t)>& work) {
    std::atomic<std::int64_t> next = 0;
    const auto take_tasks = [&](int worker) {
        for (std::int64_t task = next++; task < tasks; task = next++) {
            work(worker, task);
        }
    };
    std::vector<std::thread> threads;
    try {
        for (int worker = 1; worker < workers; ++worker) {
            threads.emplace_back(take_tasks, worker);
        }
    } catch (const std::exception&) {
        // The system has no more threads to give, and those that started do all the work.
    }
    take_tasks(0);
    for (std::thread& thread : threads) {
        thread.join();
    }
}

}  // namespace gemmsmith::cpu
