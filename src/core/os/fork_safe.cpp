#include "core/os/fork_safe.h"

#include <pthread.h>

#include <chrono>
#include <thread>

#include "core/error.h"

namespace gemmsmith {
namespace {

constexpr std::chrono::milliseconds kPollInterval{1};
// Far longer than a compile. The limit keeps a stuck thread from hanging fork() too.
constexpr std::chrono::seconds kLongestDelay{60};

constinit std::atomic<int> delaying_threads = 0;
constinit std::atomic<int> waiting_forks = 0;
constinit std::atomic<bool> locks_lost = false;  // set in a child whose fork gave up waiting
constinit thread_local int depth = 0;
constinit thread_local bool gave_up = false;

int own_share() {
    return depth > 0 ? 1 : 0;
}

void before_fork() {
    ++waiting_forks;
    const auto deadline = std::chrono::steady_clock::now() + kLongestDelay;
    gave_up = false;
    while (delaying_threads > own_share() && !gave_up) {
        std::this_thread::sleep_for(kPollInterval);
        gave_up = std::chrono::steady_clock::now() > deadline;
    }
}

void after_fork_in_parent() {
    --waiting_forks;
}

void after_fork_in_child() {
    waiting_forks = 0;
    delaying_threads = own_share();
    locks_lost = locks_lost || gave_up;
}

[[maybe_unused]] const int registered = pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);

}  // namespace

void DelayFork::begin() {
    if (depth > 0) {
        ++depth;
        return;
    }
    if (locks_lost) {
        fail(ErrorKind::kUnavailable, "this process was forked while another thread was stuck inside gemmsmith. ",
             "Start it with the 'spawn' method instead.");
    }
    // Each side announces itself and then looks for the other, so at least one of them sees the other.
    ++delaying_threads;
    while (waiting_forks > 0) {
        --delaying_threads;
        while (waiting_forks > 0) {
            std::this_thread::sleep_for(kPollInterval);
        }
        ++delaying_threads;
    }
    depth = 1;
}

void DelayFork::end() {
    if (--depth == 0) {
        --delaying_threads;
    }
}

}  // namespace gemmsmith
