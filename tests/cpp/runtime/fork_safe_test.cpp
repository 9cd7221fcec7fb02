#include "core/os/fork_safe.h"

#include <chrono>
#include <thread>
#include <vector>

#include "support.h"

namespace gemmsmith::test {
namespace {

using namespace std::chrono_literals;

ISOLATED_TEST(ForkSafe, AChildFindsTheLocksFreeAndTheDataWhole) {
    ForkSafeMutex outer;
    ForkSafeMutex inner;
    std::atomic<int> steps = 0;  // odd only under the locks
    std::jthread writer([&](const std::stop_token& stop) {
        while (!stop.stop_requested()) {
            const std::lock_guard outer_lock(outer);
            ++steps;
            std::this_thread::sleep_for(2ms);
            const std::lock_guard inner_lock(inner);  // taken while the fork is waiting
            ++steps;
        }
    });
    for (int i = 0; i < 10; ++i) {
        for (const int seen = steps; steps == seen;) {
            std::this_thread::yield();
        }
        in_child([&] {
            ASSERT_EQ(steps % 2, 0);
            const std::lock_guard outer_lock(outer);
            const std::lock_guard inner_lock(inner);
        });
    }
}

ISOLATED_TEST(ForkSafe, AThreadDoesNotDelayItsOwnFork) {
    const DelayFork delay;
    in_child([] { EXPECT_EQ(Lazy<int>().get([]() -> int { return 7; }), 7); });
}

ISOLATED_TEST(ForkSafe, LazyMakesItsValueOnceAndRetriesAfterAnError) {
    static constinit Lazy<int> lazy;
    EXPECT_THROW(lazy.get([]() -> int { throw std::range_error("not yet"); }), std::range_error);
    std::atomic<int> made = 0;
    const auto make = [&] {
        std::this_thread::sleep_for(5ms);
        return ++made;
    };
    std::vector<std::jthread> threads(8);
    for (std::jthread& thread : threads) {
        thread = std::jthread([&] { EXPECT_EQ(lazy.get(make), 1); });
    }
    threads.clear();
    EXPECT_EQ(made, 1);
}

}  // namespace
}  // namespace gemmsmith::test
