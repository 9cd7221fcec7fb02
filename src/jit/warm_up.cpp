#include "jit/warm_up.h"

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

#include "core/os/cores.h"

namespace gemmsmith::jit {
namespace {

constexpr std::chrono::milliseconds kCallbackInterval{50};

// What the workers and the calling thread share.
class Queue {
public:
    Queue(std::span<const KernelSource> sources, std::string_view target)
        : sources_(sources), target_(target), progress_{.total = static_cast<int>(sources.size())} {}

    void work(const std::stop_token& stop) {
        std::unique_lock lock(mutex_);
        while (next_ < sources_.size() && !error_ && !stop.stop_requested()) {
            const KernelSource& source = sources_[next_++];
            lock.unlock();
            try {
                const Binary binary = find_or_compile(source, target_);
                lock.lock();
                ++progress_.done;
                progress_.compiled += binary.compiled ? 1 : 0;
                progress_.unsaved += binary.file.empty() ? 1 : 0;
            } catch (...) {
                lock.lock();
                error_ = error_ ? error_ : std::current_exception();
            }
            changed_.notify_one();
        }
    }

    // Waits a short while for more than `done` kernels to be done. Throws a worker's error.
    WarmUpProgress progress_after(int done) {
        std::unique_lock lock(mutex_);
        changed_.wait_for(lock, kCallbackInterval, [&] { return progress_.done > done || error_; });
        if (error_) {
            std::rethrow_exception(error_);
        }
        return progress_;
    }

private:
    std::span<const KernelSource> sources_;
    std::string_view target_;
    std::mutex mutex_;
    std::condition_variable changed_;
    std::size_t next_ = 0;
    WarmUpProgress progress_;
    std::exception_ptr error_;
};

// Stops all of its threads before it waits for any.
class Workers {
public:
    Workers() = default;
    ~Workers() { stop_.request_stop(); }
    Workers(const Workers&) = delete;
    Workers& operator=(const Workers&) = delete;

    void add(Queue& queue) {
        threads_.emplace_back([&queue, stop = stop_.get_token()] { queue.work(stop); });
    }

private:
    std::stop_source stop_;
    std::vector<std::jthread> threads_;
};

}  // namespace

WarmUpProgress warm_up(std::span<const KernelSource> sources, std::string_view target, const WarmUpCallback& callback,
                       int threads) {
    const auto go_on = [&](const WarmUpProgress& progress) { return !callback || callback(progress); };
    WarmUpProgress progress{.total = static_cast<int>(sources.size())};
    if (!go_on(progress) || sources.empty()) {
        return progress;
    }
    Queue queue(sources, target);
    {
        Workers workers;
        const int count = std::min(threads > 0 ? threads : usable_cores(), progress.total);
        for (int i = 0; i < count; ++i) {
            workers.add(queue);
        }
        do {
            progress = queue.progress_after(progress.done);
        } while (go_on(progress) && progress.done < progress.total);
    }
    return queue.progress_after(-1);  // with the compiles that were in flight
}

}  // namespace gemmsmith::jit
