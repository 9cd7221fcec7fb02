#include "ordering.h"

#include <algorithm>
#include <cstring>

namespace simulator {
namespace {

// Which bytes of the word at `word` lie in [start, end).
u32 bytes_within(u64 word, u64 start, u64 end) {
    return low_bits(0xf, end - word) & ~low_bits(0xf, start > word ? start - word : 0);
}

}  // namespace

void Clock::cover(u32 first, u32 end) {
    if (times_.empty()) {
        first_ = first;
    } else if (first < first_) {
        times_.insert(times_.begin(), first_ - first, {});
        first_ = first;
    }
    times_.resize(std::max<std::size_t>(times_.size(), end - first_));
}

void Clock::advance(u32 agent, u32 time) {
    cover(agent, agent + 1);
    times_[agent - first_].seen = std::max(times_[agent - first_].seen, time);
}

void Clock::merge(const Clock& other) {
    if (other.is_empty()) {
        return;
    }
    follows_previous_grid |= other.follows_previous_grid;
    cover(other.first_, other.first_ + other.times_.size());
    Times* own = &times_[other.first_ - first_];
    for (const Times& times : other.times_) {
        *own = {std::max(own->seen, times.seen),
                {std::max(own->fenced[0], times.fenced[0]), std::max(own->fenced[1], times.fenced[1])}};
        ++own;
    }
}

void Clock::fence_proxy(Memory memory) {
    for (Times& times : times_) {
        times.fenced.at(static_cast<int>(memory)) = times.seen;
    }
}

inline void History::check(const Access& earlier, const Access& later, const Clock& clock, u64 offset) const {
    if ((earlier.bytes & later.bytes) == 0 || (earlier.is_strong && later.is_strong)) {
        return;
    }
    const Clock::Times known = clock.of(earlier.agent);
    if (earlier.time > known.seen && (earlier.agent != later.agent || earlier.time == Access::kUnfinished)) {
        throw Race{earlier, false, memory_, offset};
    }
    if (later.in_async_proxy && !later.writes && !earlier.in_async_proxy &&
        earlier.time > known.fenced[static_cast<int>(memory_)]) {
        throw Race{earlier, true, memory_, offset};
    }
}

inline void History::add_to(Word& word, Access access, const Clock& clock, u64 offset) const {
    if (!access.repeats || word.write.time == Access::kUnfinished) {
        check(word.write, access, clock, offset);
    }
    if (access.writes) {
        check(word.read, access, clock, offset);
    }
    Access& latest = access.writes ? word.write : word.read;
    if (access.writes || latest.time != Access::kUnfinished) {
        access.bytes |= latest.agent == access.agent && latest.time == access.time ? latest.bytes : 0;
        latest = access;
    }
}

void History::add(u64 offset, u64 bytes, Access access, const Clock& clock) {
    const u64 end = offset + bytes;
    for (u64 at = offset / 4 * 4; at < end;) {
        const u64 page_end = std::min(end, (at / kPageBytes + 1) * kPageBytes);
        std::unique_ptr<Page>& page = pages_[at / kPageBytes];
        if (!page) {
            // Most of global memory is only read. A write that races with such a read is found in the other order.
            if (memory_ == Memory::kGlobal && !access.writes) {
                at = page_end;
                continue;
            }
            page = std::make_unique<Page>();
        }
        Word* word = &(*page)[at % kPageBytes / 4];
        const Word before = *word;
        access.bytes = bytes_within(at, offset, end);
        add_to(*word, access, clock, at);
        // Its neighbours mostly have the same history, and so get the same result.
        const bool is_whole = at >= offset;
        Word* next = word + 1;
        for (at += 4; is_whole && at + 4 <= page_end && std::memcmp(next, &before, sizeof(Word)) == 0; at += 4) {
            *next++ = *word;
        }
    }
}

void History::finish(u64 offset, u64 bytes, const Access& access, u32 time) {
    for (u64 at = offset / 4 * 4; at < offset + bytes; at += 4) {
        if (const std::unique_ptr<Page>& page = pages_[at / kPageBytes]) {
            Word& word = (*page)[at % kPageBytes / 4];
            Access& latest = access.writes ? word.write : word.read;
            if (latest.time == Access::kUnfinished && latest.agent == access.agent) {
                latest.time = time;
            }
        }
    }
}

bool History::was_written(u64 offset, u64 bytes) const {
    for (u64 at = offset / 4 * 4; at < offset + bytes; at += 4) {
        const std::unique_ptr<Page>& page = pages_[at / kPageBytes];
        if (page && ((*page)[at % kPageBytes / 4].write.bytes & bytes_within(at, offset, offset + bytes)) != 0) {
            return true;
        }
    }
    return false;
}

}  // namespace simulator
