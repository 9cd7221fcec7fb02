// `cp.async`, of at most 16 bytes. A copy is made only when its thread waits for it, or its mbarrier is needed.
#include <cstring>

#include "decoder.h"

namespace simulator {
namespace {

CopyGroups<SmallCopy>& copies_of(Warp& warp, int lane) {
    warp.small_copies.resize(kLanes);
    return warp.small_copies[lane];
}

void finish_oldest(const Warp& warp, std::deque<SmallCopy>& copies) {
    const SmallCopy& copy = copies.front();
    std::memset(copy.to.data, 0, copy.to.bytes);
    if (copy.source_bytes > 0) {
        std::memcpy(copy.to.data, copy.from, copy.source_bytes);
    }
    copy.to.finish(copy.access, copy.signalled_at != 0 ? copy.signalled_at : warp.time());
    copies.pop_front();
}

Action start_copy(Decoder& decoder) {
    const bool has_limit = decoder.size() - decoder.take_cache_hints() > 3;
    require_known(decoder.take_one_of({"shared", "shared::cta"}) >= 0 && decoder.take("global"));
    const bool limit_is_predicate = has_limit && decoder[3].is_predicate;
    return [=, &to = decoder[0], &from = decoder[1], size = decoder[2].value,
            limit = decoder[has_limit ? 3 : 2].value](Warp& warp) {
        const u32 bytes = warp.uniform(size);
        const Access access = warp.unfinished_access(true, false);
        for (const int lane : LanesOf{warp.active}) {
            const u32 value = warp[limit][lane];
            const u32 source_bytes = limit_is_predicate ? (value % 2 == 1 ? 0 : bytes) : value;
            if (source_bytes > bytes) {
                fault("invalid operand: lane ", lane, " reads ", source_bytes, " bytes for a copy of ", bytes);
            }
            Span source;
            if (source_bytes > 0) {
                source = locate(warp, lane, Space::kGlobal, warp.address(from, lane), source_bytes, bytes);
                source.record(warp, warp.access(false));
            }
            const Span target = locate(warp, lane, Space::kShared, warp.address(to, lane), bytes, bytes);
            target.record(warp, access);
            CopyGroups<SmallCopy>& groups = copies_of(warp, lane);
            groups.copies.push_back({groups.committed, warp.grid.copies++, target, source.data, source_bytes, access});
        }
    };
}

Action arrive_after_copies(Decoder& decoder) {
    const bool is_counted = decoder.take("noinc");  // in the barrier's count, which it raises otherwise
    require_known(decoder.take("arrive") && decoder.take("b64"));
    return [is_counted, space = decoder.take_space(), &address = decoder[0]](Warp& warp) {
        std::map<u32, u32> lanes_by_barrier;
        for (const int lane : LanesOf{warp.active}) {
            const u32 barrier = locate(warp, lane, space, warp.address(address, lane), 8, 8).offset;
            warp.cta.mbarrier(barrier).pending += is_counted ? 0 : 1;
            lanes_by_barrier[barrier] |= 1U << lane;
            for (SmallCopy& copy : copies_of(warp, lane).copies) {
                copy.signalled_at = copy.signalled_at != 0 ? copy.signalled_at : warp.time();
            }
        }
        Clock clock;
        warp.release(clock);
        for (const auto& entry : lanes_by_barrier) {
            const auto finish = [&warp, clock, barrier = entry.first, lanes = entry.second, end = warp.grid.copies] {
                for (const int lane : LanesOf{lanes}) {
                    std::deque<SmallCopy>& copies = copies_of(warp, lane).copies;
                    while (!copies.empty() && copies.front().number < end) {
                        finish_oldest(warp, copies);
                    }
                }
                warp.cta.arrive(barrier, std::popcount(lanes), 0, clock);
            };
            warp.cta.cluster.signals.push_back({&warp, warp.pc, &warp.cta, entry.first, false, finish});
        }
    };
}

}  // namespace

Action decode_small_copy(Decoder& decoder) {
    if (decoder.name() != "cp" || !decoder.take("async")) {
        return {};
    }
    if (decoder.take("mbarrier")) {
        return arrive_after_copies(decoder);
    }
    enum Kind { kCommit, kWaitForAll, kWait };
    const int kind = decoder.take_one_of({"commit_group", "wait_all", "wait_group"});
    if (kind < 0) {
        return start_copy(decoder);
    }
    return [kind, pending = decoder.value_or(0, kZero)](Warp& warp) {
        for (const int lane : LanesOf{warp.active}) {
            auto& [copies, committed] = copies_of(warp, lane);
            committed += kind == kWait ? 0 : 1;
            while (kind != kCommit && !copies.empty() && copies.front().group + warp[pending][lane] < committed) {
                finish_oldest(warp, copies);
            }
        }
    };
}

}  // namespace simulator
