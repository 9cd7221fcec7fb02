// Named barriers, the cluster's barrier and mbarriers.
#include "decoder.h"

namespace simulator {
namespace {

// Tells whether the phase that the warp arrived in has ended, and blocks if not.
bool pass(Warp& warp, const Barrier& barrier, std::optional<u32>& phase) {
    if (*phase == barrier.phase) {
        warp.block();
        return false;
    }
    phase.reset();
    warp.clock.merge(barrier.completed);
    return true;
}

Action named_barrier(Decoder& decoder) {
    enum Kind { kSync, kArrive, kReduce };
    const int kind = decoder.take_one_of({"sync", "arrive", "red"});
    const int reduction = decoder.take_one_of({"popc", "and", "or"});
    decoder.take_one_of({"u32", "pred"});
    decoder.take("cta");
    decoder.take("aligned");
    decoder.synchronize();
    const int first = kind == kReduce ? 1 : 0;
    const bool has_count = decoder.size() == 2 + 2 * first;
    return [=, target = decoder[0].value, id = decoder[first].value, count = decoder.value_or(first + 1, kZero),
            &predicate = decoder[decoder.size() - 1]](Warp& warp) {
        if (warp.uniform(id) >= warp.cta.barriers.size() || (has_count && warp.uniform(count) % kLanes != 0)) {
            fault("invalid operand: there are 16 barriers, and they count whole warps");
        }
        Barrier& barrier = warp.cta.barriers[warp.uniform(id)];
        if (!warp.barrier_phase) {
            const std::optional<u32> threads = has_count ? std::optional(warp.uniform(count)) : std::nullopt;
            const u32 everyone = warp.cta.warps.size() * kLanes;
            if (barrier.arrivals++ > 0 && barrier.threads.value_or(everyone) != threads.value_or(everyone)) {
                fault("invalid operand: other warps are at this barrier with another count of threads");
            }
            barrier.threads = threads;
            barrier.votes += kind == kReduce ? std::popcount(warp.lanes_where(predicate) & warp.active) : 0;
            barrier.voters += std::popcount(warp.active);
            warp.barrier_phase = kind == kArrive ? std::nullopt : std::optional(barrier.phase);
            warp.release(barrier.arrived);
            warp.cta.try_to_complete(barrier);
        }
        if (kind != kArrive && pass(warp, barrier, warp.barrier_phase) && kind == kReduce) {
            const auto [votes, voters] = barrier.result;
            Lanes results;
            results.fill(std::array<u32, 3>{votes, votes == voters, votes > 0}.at(reduction));
            warp.write(target, results);
        }
    };
}

// The manual lets a warp that has exited count as arrived. Hopper hangs then, and so does this.
void arrive_in_cluster(Warp& warp, bool releases) {
    Cluster& cluster = warp.cta.cluster;
    Barrier& barrier = cluster.barrier;
    if (warp.cluster_phase) {
        fault("missing wait: the warp arrives at the cluster's barrier twice");
    }
    warp.cluster_phase = barrier.phase;
    if (releases) {
        warp.release(barrier.arrived);
    } else {
        barrier.arrived.merge(warp.fenced[static_cast<int>(Memory::kShared)]);
    }
    if (++barrier.arrivals == cluster.ctas.size() * warp.cta.warps.size()) {
        barrier = {.phase = barrier.phase + 1, .completed = std::move(barrier.arrived)};
        for (Cta& cta : cluster.ctas) {
            cta.wake();
        }
    }
}

Action cluster_barrier(Decoder& decoder) {
    const Ordering ordering = decoder.take_ordering();
    decoder.take("aligned");
    decoder.synchronize();
    if (decoder.take("arrive")) {
        return [releases = ordering.releases || !ordering.is_strong](Warp& warp) { arrive_in_cluster(warp, releases); };
    }
    require_known(decoder.take("wait"));
    return [](Warp& warp) {
        if (!warp.cluster_phase) {
            fault("deadlock: the warp waits at the cluster's barrier without having arrived");
        }
        pass(warp, warp.cta.cluster.barrier, warp.cluster_phase);
    };
}

Span locate_barrier(Warp& warp, int lane, Space space, const Operand& address) {
    return locate(warp, lane, space, warp.address(address, lane), 8, 8);
}

// The state that an arrival returns is the number of its phase.
Action arrive(Decoder& decoder, Space space, bool releases) {
    const bool expects = decoder.take("expect_tx");
    decoder.take("noComplete");
    return [=, state = decoder[0].value, &address = decoder[1], has_count = !expects && decoder.size() > 2,
            amount = decoder.value_or(2, kZero)](Warp& warp) {
        Clock clock = releases ? Clock() : warp.fenced[static_cast<int>(Memory::kShared)];
        if (releases) {
            warp.release(clock);
        }
        for (const int lane : LanesOf{warp.active}) {
            const Span span = locate_barrier(warp, lane, space, address);
            const auto value = static_cast<int>(warp[amount][lane]);
            warp.write(state, lane, span.owner->mbarrier(span.offset).phase);
            span.owner->arrive(span.offset, has_count ? value : 1, expects ? value : 0, clock);
        }
        warp.note_progress();
    };
}

// Whether the next instruction only repeats this one after a failure.
bool is_retried_at_once(const Warp& warp, Register result) {
    const Instruction& next = warp.grid.kernel.code[warp.pc + 1];
    return next.opcode.starts_with("bra") && next.guard && next.guard->value == result && next.guard->negated &&
           warp[next.operands[0].value][0] == static_cast<u64>(warp.pc);
}

Action test_phase(Decoder& decoder, Space space, bool acquires) {
    decoder.take("parity");
    return [=, result = decoder[0].value, &address = decoder[1], phase = decoder[2].value](Warp& warp) {
        u32 passed = 0;
        const Mbarrier* merged = nullptr;
        for (const int lane : LanesOf{warp.active}) {
            const Span span = locate_barrier(warp, lane, space, address);
            Mbarrier& barrier = span.owner->mbarrier(span.offset);
            const bool has_ended = barrier.phase % 2 != warp[phase][lane] % 2;
            if (has_ended && merged != &barrier) {
                (acquires ? warp.clock : warp.observed[static_cast<int>(Memory::kShared)]).merge(barrier.completed);
                merged = &barrier;
            }
            barrier.is_awaited |= !has_ended;
            passed |= has_ended ? 1U << lane : 0;
            warp.write(result, lane, has_ended ? 1 : 0);
        }
        if (passed == 0 && is_retried_at_once(warp, result)) {
            warp.block();
        } else if (passed != warp.active) {
            warp.poll();
        }
    };
}

Action mbarrier(Decoder& decoder) {
    enum Kind { kArrive, kTryWait, kTestWait, kInit, kInvalidate, kExpect, kComplete };
    const int kind =
        decoder.take_one_of({"arrive", "try_wait", "test_wait", "init", "inval", "expect_tx", "complete_tx"});
    const Space space = decoder.take_space();
    const Ordering ordering = decoder.take_ordering();
    require_known(kind >= 0 && decoder.take("b64"));
    if (kind == kArrive) {
        return arrive(decoder, space, ordering.releases || !ordering.is_strong);
    }
    if (kind == kTryWait || kind == kTestWait) {
        return test_phase(decoder, space, ordering.acquires || !ordering.is_strong);
    }
    return [=, &address = decoder[0], amount = decoder.value_or(1, kZero)](Warp& warp) {
        for (const int lane : LanesOf{warp.active}) {
            const Span span = locate_barrier(warp, lane, space, address);
            const auto value = static_cast<int>(warp[amount][lane]);
            if (kind == kInit) {
                span.record(warp, warp.access(true));
                span.owner->mbarriers[span.offset] = {.expected = value, .pending = value};
            } else if (kind == kInvalidate) {
                span.owner->mbarriers.erase(span.offset);
            } else {
                span.owner->arrive(span.offset, 0, kind == kExpect ? value : -value, {});
            }
        }
    };
}

}  // namespace

Action decode_barrier(Decoder& decoder) {
    if (decoder.name() == "mbarrier") {
        return mbarrier(decoder);
    }
    if (decoder.name() != "bar" && decoder.name() != "barrier") {
        return {};
    }
    if (decoder.take("warp")) {
        decoder.take("sync");
        decoder.synchronize(decoder[0].value);
        return do_nothing;
    }
    return decoder.take("cluster") ? cluster_barrier(decoder) : named_barrier(decoder);
}

}  // namespace simulator
