// Finds races with vector clocks: two accesses to a byte, one of them a write, that nothing puts in order.
//
// An agent is a warp, or the tensor cores as they work for one warp. So a race between two lanes is not seen.
#pragma once

#include <memory>
#include <unordered_map>
#include <vector>

#include "base.h"

namespace simulator {

enum class Memory { kShared, kGlobal, kTensor };

// For each agent, the latest time whose accesses are known to be over.
class Clock {
public:
    struct Times {
        u32 seen = 0;
        std::array<u32, 2> fenced{};  // the same for the async proxy, in shared and in global memory
    };

    [[nodiscard]] Times of(u32 agent) const {
        return agent - first_ < times_.size() ? times_[agent - first_] : Times{};
    }
    [[nodiscard]] bool is_empty() const { return times_.empty(); }
    void advance(u32 agent, u32 time);
    void merge(const Clock& other);
    void fence_proxy(Memory memory);

    bool follows_previous_grid = false;  // by `griddepcontrol.wait`, or because the launch is not a dependent one

private:
    void cover(u32 first, u32 end);

    u32 first_ = 0;  // most clocks know only of one cluster, so only a range of agents is kept
    std::vector<Times> times_;
};

struct Access {
    static constexpr u32 kUnfinished = ~0U;  // the time of an asynchronous access, until it is over

    u32 agent = 0;
    u32 time = 0;
    u32 pc : 24 = 0;
    u32 bytes : 4 = 0;  // which of a word's
    u32 writes : 1 = 0;
    u32 is_strong : 1 = 0;  // atomic, volatile or with a scope. Two such accesses never race
    u32 in_async_proxy : 1 = 0;
    u32 repeats : 1 = 0;  // it writes what is there already, as when several warps store one value
};

// Thrown for the later of the two accesses.
struct Race {
    Access earlier;
    bool lacks_only_proxy_fence;
    Memory memory;
    u64 offset;
};

// The latest write and the latest read of each word of a memory.
class History {
public:
    History(Memory memory, u64 bytes) : memory_(memory), pages_(bytes / kPageBytes + 2) {}

    [[nodiscard]] Memory memory() const { return memory_; }

    // Checks an access against the earlier ones, and records it.
    void add(u64 offset, u64 bytes, Access access, const Clock& clock);
    // Gives an unfinished access the time at which it is over.
    void finish(u64 offset, u64 bytes, const Access& access, u32 time);
    [[nodiscard]] bool was_written(u64 offset, u64 bytes) const;

    std::unordered_map<u64, Clock> released;  // what a strong read at each offset may acquire

private:
    static constexpr u64 kPageBytes = 1024;
    struct Word {
        Access write;
        Access read;
    };
    using Page = std::array<Word, kPageBytes / 4>;

    void add_to(Word& word, Access access, const Clock& clock, u64 offset) const;
    void check(const Access& earlier, const Access& later, const Clock& clock, u64 offset) const;

    Memory memory_;
    std::vector<std::unique_ptr<Page>> pages_;
};

}  // namespace simulator
