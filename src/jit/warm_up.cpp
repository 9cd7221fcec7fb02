#include "jit/warm_up.h"

#include <algorithm>
#include <atomic>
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

// Threads that take the kernels in order, and compile those that are not in the cache.
class Workers {
public:
    Workers(std::span<const KernelSource> sources, std::string_view target)
        : sources_(sources), target_(target), progress_{.total = static_cast<int>(sources.size())} {}
    ~Workers() { stop(); }

    void start(int threads) {
        for (int i = 0; i < std::min(threads, static_cast<int>(sources_.size())); ++i) {
            threads_.emplace_back([this] { work(); });
        }
    }

    // Waits for the compiles in flight, and starts no more.
    void stop() {
        stopped_ = true;
        threads_.clear();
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
    void work() {
        std::unique_lock lock(mutex_);
        while (next_ < sources_.size() && !error_ && !stopped_) {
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

    std::span<const KernelSource> sources_;
    std::string_view target_;
    std::mutex mutex_;
    std::condition_variable changed_;
    std::size_t next_ = 0;
    WarmUpProgress progress_;
    std::exception_ptr error_;
    std::atomic<bool> stopped_ = false;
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
    Workers workers(sources, target);
    workers.start(threads > 0 ? threads : usable_cores());
    do {
        progress = workers.progress_after(progress.done);
    } while (go_on(progress) && progress.done < progress.total);
    workers.stop();
    return workers.progress_after(-1);  // with the compiles that were in flight
}

}  // namespace gemmsmith::jit
