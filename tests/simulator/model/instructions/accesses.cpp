// Loads, stores, atomics and fences. Memory is sequentially consistent here, so what a weaker order would allow shows
// only as a race.
#include <cstring>

#include "decoder.h"

namespace simulator {
namespace {

// A scope below the GPU's orders only what is passed through shared memory.
bool is_in_scope(const Ordering& ordering, Memory memory) {
    return ordering.spans_gpu || memory == Memory::kShared;
}

void record(Warp& warp, const Span& span, const Ordering& ordering, bool writes, bool repeats = false) {
    Access access = warp.access(writes);
    access.repeats = repeats;
    access.is_strong = ordering.is_strong;
    span.record(warp, access);
}

void acquire_from(Warp& warp, const Span& span, const Ordering& ordering) {
    if (span.history == nullptr || !ordering.is_strong) {
        return;
    }
    const Memory memory = span.history->memory();
    if (const auto found = span.history->released.find(span.offset); found != span.history->released.end()) {
        const bool at_once = ordering.acquires && is_in_scope(ordering, memory);
        (at_once ? warp.clock : warp.observed.at(static_cast<int>(memory))).merge(found->second);
    }
}

void release_to(Warp& warp, const Span& span, const Ordering& ordering) {
    if (span.history == nullptr || !ordering.is_strong) {
        return;
    }
    const Memory memory = span.history->memory();
    if (ordering.releases && is_in_scope(ordering, memory)) {
        warp.release(span.history->released[span.offset]);
    } else if (const Clock& fenced = warp.fenced.at(static_cast<int>(memory)); !fenced.is_empty()) {
        span.history->released[span.offset].merge(fenced);
    }
}

u64 read_element(const u8* from, int bytes) {
    u64 value = 0;
    std::memcpy(&value, from, bytes);
    return value;
}

// Tells whether it was there already.
bool write_element(Warp& warp, const Span& span, std::size_t index, int bytes, u64 value) {
    const bool repeats = std::memcmp(span.data + index * bytes, &value, bytes) == 0;
    std::memcpy(span.data + index * bytes, &value, bytes);
    if (!repeats && (span.owner != nullptr || span.allocation != nullptr)) {
        warp.note_progress();
    }
    return repeats;
}

// What the modifiers of a load, a store or an atomic say.
struct Form {
    explicit Form(Decoder& decoder)
        : space(decoder.take_space()),
          ordering(decoder.take_ordering()),
          count(decoder.take_vector()),
          type(decoder.take_type()) {
        decoder.take_cache_hints();
    }

    [[nodiscard]] Span locate_in(Warp& warp, int lane, const Operand& address) const {
        const int bytes = count * type.bytes();
        return locate(warp, lane, space, warp.address(address, lane), bytes, bytes);
    }

    Space space;
    Ordering ordering;
    int count;
    Type type;
};

Action load(Decoder& decoder) {
    decoder.take("nc");
    const Form form(decoder);
    const Type whole{form.type.kind, 8 * form.type.bytes()};
    return [form, whole, &targets = decoder[0].items, &address = decoder[1]](Warp& warp) {
        for (const int lane : LanesOf{warp.active}) {
            const Span span = form.locate_in(warp, lane, address);
            acquire_from(warp, span, form.ordering);
            record(warp, span, form.ordering, false);
            for (std::size_t i = 0; i < targets.size(); ++i) {
                warp.write(targets[i], lane, whole.extend(read_element(span.data + i * whole.bytes(), whole.bytes())));
            }
        }
        if (form.ordering.is_strong) {
            warp.poll();
        }
    };
}

Action store(Decoder& decoder) {
    return [form = Form(decoder), &address = decoder[0], &values = decoder[1].items](Warp& warp) {
        for (const int lane : LanesOf{warp.active}) {
            const Span span = form.locate_in(warp, lane, address);
            bool repeats = true;
            for (std::size_t i = 0; i < values.size(); ++i) {
                repeats &= write_element(warp, span, i, form.type.bytes(), warp[values[i]][lane]);
            }
            record(warp, span, form.ordering, true, repeats);
            release_to(warp, span, form.ordering);
        }
    };
}

// `st.async`, which counts its bytes on an mbarrier of the CTA that it writes to.
Action store_async(Decoder& decoder) {
    require_known(decoder.take("mbarrier::complete_tx::bytes"));
    return [form = Form(decoder), &address = decoder[0], &values = decoder[1].items, &signal = decoder[2]](Warp& warp) {
        using Piece = std::pair<Span, std::array<u8, 16>>;
        const Access access = warp.unfinished_access(true, false);
        std::map<std::pair<u32, u32>, std::vector<Piece>> by_barrier;  // which is a rank and an address
        for (const int lane : LanesOf{warp.active}) {
            const Span span = form.locate_in(warp, lane, address);
            const Span barrier = locate(warp, lane, form.space, warp.address(signal, lane), 8, 8);
            if (span.owner != barrier.owner) {
                fault("invalid operand: the mbarrier is not in the CTA that is written to");
            }
            barrier.owner->mbarrier(barrier.offset);
            span.record(warp, access);
            Piece& piece = by_barrier[{span.owner->rank, barrier.offset}].emplace_back(span, Piece::second_type{});
            for (std::size_t i = 0; i < values.size(); ++i) {
                std::memcpy(&piece.second.at(i * form.type.bytes()), &warp[values[i]][lane], form.type.bytes());
            }
        }
        const u32 time = warp.time();
        Clock clock;
        warp.release(clock);
        for (const auto& [place, pieces] : by_barrier) {
            Cta& cta = warp.cta.cluster.ctas[place.first];
            const auto finish = [=, &cta, barrier = place.second, pieces = pieces] {
                for (const auto& [span, bytes] : pieces) {
                    std::memcpy(span.data, bytes.data(), span.bytes);
                    span.finish(access, time);
                }
                cta.arrive(barrier, 0, -static_cast<i64>(pieces.size() * pieces[0].first.bytes), clock);
            };
            cta.cluster.signals.push_back({&warp, warp.pc, &cta, place.second, false, finish});
        }
    };
}

// `atom`, or `red`, which returns nothing and so acquires nothing.
Action atomic(Decoder& decoder) {
    const bool returns = decoder.name() == "atom";
    const bool compares = decoder.take("cas");
    const std::optional<Reduction> reduction = compares ? Reduction::kExchange : decoder.take_reduction();
    require_known(reduction.has_value());
    Form form(decoder);
    form.ordering.is_strong = true;
    const int first = returns ? 1 : 0;
    return [=, &targets = decoder[0].items, &address = decoder[first], expected = decoder[first + 1].value,
            &values = decoder[first + (compares ? 2 : 1)].items](Warp& warp) {
        const int bytes = form.type.bytes();
        warp.poll();
        for (const int lane : LanesOf{warp.active}) {
            const Span span = form.locate_in(warp, lane, address);
            if (returns) {
                acquire_from(warp, span, form.ordering);
            }
            const bool writes = !compares || read_element(span.data, bytes) == form.type.extend(warp[expected][lane]);
            record(warp, span, form.ordering, writes);
            for (std::size_t i = 0; i < values.size(); ++i) {
                const u64 old = read_element(span.data + i * bytes, bytes);
                write_element(warp, span, i, bytes,
                              writes ? reduce(*reduction, form.type, old, warp[values[i]][lane]) : old);
                warp.write(returns ? targets[i] : kSink, lane, old);
            }
            if (writes) {
                release_to(warp, span, form.ordering);
            }
        }
    };
}

Action proxy_fence(Decoder& decoder) {
    if (decoder.take("tensormap::generic")) {
        if (!decoder.take_ordering().acquires) {
            return do_nothing;
        }
        return [&map = decoder[0]](Warp& warp) {
            for (const int lane : LanesOf{warp.active}) {
                warp.cta.acquired_maps.insert(warp.address(map, lane));
            }
        };
    }
    require_known(decoder.take("async"));
    return [space = decoder.take_space()](Warp& warp) {
        if (space != Space::kGlobal) {
            warp.clock.fence_proxy(Memory::kShared);
        }
        if (space == Space::kGlobal || space == Space::kGeneric) {
            warp.clock.fence_proxy(Memory::kGlobal);
        }
        warp.clock.advance(warp.agent, warp.time() + 1);
    };
}

Action fence(Decoder& decoder) {
    if (decoder.take("proxy")) {
        return proxy_fence(decoder);
    }
    const Ordering ordering = decoder.take_ordering();
    if (decoder.take("mbarrier_init")) {
        return do_nothing;
    }
    return [ordering](Warp& warp) {
        const std::size_t memories = ordering.spans_gpu ? 2 : 1;
        for (std::size_t memory = 0; memory < memories && (ordering.acquires || !ordering.is_strong); ++memory) {
            warp.clock.merge(warp.observed[memory]);
        }
        for (std::size_t memory = 0; memory < memories && (ordering.releases || !ordering.is_strong); ++memory) {
            warp.release(warp.fenced[memory]);
        }
    };
}

}  // namespace

Action decode_access(Decoder& decoder) {
    const std::string_view name = decoder.name();
    if (name == "ld" || name == "ldu") {
        return load(decoder);
    }
    if (name == "st") {
        return decoder.take("async") ? store_async(decoder) : store(decoder);
    }
    if (name == "atom" || name == "red") {
        return atomic(decoder);
    }
    if (name == "fence" || name == "membar") {
        return fence(decoder);
    }
    if (name == "prefetch") {
        decoder.take_space();
        decoder.take_cache_hints();
        decoder.take_one_of({"L1", "L2", "tensormap"});
        return do_nothing;
    }
    return {};
}

}  // namespace simulator
