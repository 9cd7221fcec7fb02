// Branches, what the lanes of a warp do together, and the control of registers and of dependent launches.
#include "decoder.h"

namespace simulator {
namespace {

// Sets the first operand, and the predicate after its `|` if there is one.
void write_with_predicate(Warp& warp, const Operand& target, const Lanes& values, const Lanes& predicates) {
    warp.write(target.value, values);
    if (target.items.size() > 1) {
        warp.write(target.items[1], predicates);
    }
}

Action shuffle(Decoder& decoder) {
    enum Mode { kUp, kDown, kButterfly, kIndexed };
    const int mode = decoder.take_one_of({"up", "down", "bfly", "idx"});
    decoder.take_type();
    return
        [mode, &target = decoder[0], from = decoder[1].value, b = decoder[2].value, c = decoder[3].value](Warp& warp) {
            Lanes values{};
            Lanes inside{};
            for (const int lane : LanesOf{warp.active}) {
                const int step = static_cast<int>(warp[b][lane] % kLanes);
                const int segment = static_cast<int>(bit_field(warp[c][lane], 8, 5));
                const int limit = (lane & segment) | (static_cast<int>(warp[c][lane] % kLanes) & ~segment);
                const int other =
                    std::array{lane - step, lane + step, lane ^ step, (lane & segment) | (step & ~segment)}[mode];
                inside[lane] = (mode == kUp ? other >= limit : other <= limit) ? 1 : 0;
                const int source = inside[lane] != 0 ? other : lane;
                values[lane] = (warp.active >> source & 1) != 0 ? warp[from][source] : ~u64{0};
            }
            write_with_predicate(warp, target, values, inside);
        };
}

// An action that gives each lane `function(warp, lane, members)`. The last operand is the mask of the members.
template <typename Function>
Action across_members(const Decoder& decoder, Function function) {
    return [function, target = decoder[0].value, mask = decoder[decoder.size() - 1].value](Warp& warp) {
        Lanes values{};
        for (const int lane : LanesOf{warp.active}) {
            values[lane] = function(warp, lane, static_cast<u32>(warp[mask][lane]) & warp.active);
        }
        warp.write(target, values);
    };
}

Action vote(Decoder& decoder) {
    const int mode = decoder.take_one_of({"ballot", "all", "any", "uni"});
    decoder.take_type();
    return across_members(decoder, [mode, &predicate = decoder[1]](const Warp& warp, int /*lane*/, u32 members) {
        const u32 ballot = warp.lanes_where(predicate) & members;
        return std::array<u32, 4>{ballot, ballot == members, ballot != 0, ballot == members || ballot == 0}[mode];
    });
}

Action reduce_lanes(Decoder& decoder) {
    const std::optional<Reduction> reduction = decoder.take_reduction();
    require_known(reduction.has_value());
    return across_members(
        decoder, [=, type = decoder.take_type(), from = decoder[1].value](const Warp& warp, int lane, u32 members) {
            u64 total = warp[from][lane];
            for (const int other : LanesOf{members & ~(1U << lane)}) {
                total = reduce(*reduction, type, total, warp[from][other]);
            }
            return total;
        });
}

Action match(Decoder& decoder) {
    const bool needs_all = decoder.take_one_of({"all", "any"}) == 0;
    const Action find = across_members(
        decoder, [=, type = decoder.take_type(), from = decoder[1].value](const Warp& warp, int lane, u32 members) {
            u32 equal = 0;
            for (const int other : LanesOf{members}) {
                equal |= type.extend(warp[from][other]) == type.extend(warp[from][lane]) ? 1U << other : 0;
            }
            return needs_all && equal != members ? 0 : equal;
        });
    return [find, &target = decoder[0]](Warp& warp) {
        find(warp);
        for (const int lane : LanesOf{target.items.size() > 1 ? warp.active : 0}) {
            warp.write(target.items[1], lane, warp[target.value][lane] != 0 ? 1 : 0);
        }
    };
}

Action elect(const Decoder& decoder) {
    return [&target = decoder[0]](Warp& warp) {
        Lanes leaders;
        Lanes elected{};
        leaders.fill(*LanesOf{warp.active});
        elected[leaders[0]] = 1;
        write_with_predicate(warp, target, leaders, elected);
    };
}

Action collective(Decoder& decoder) {
    const std::string_view name = decoder.name();
    require_known(decoder.take("sync"));
    decoder.synchronize(decoder[decoder.size() - 1].value);
    if (name == "shfl") {
        return shuffle(decoder);
    }
    if (name == "vote") {
        return vote(decoder);
    }
    if (name == "redux") {
        return reduce_lanes(decoder);
    }
    return name == "match" ? match(decoder) : elect(decoder);
}

Action set_register_count(Decoder& decoder) {
    const bool grows = decoder.take_one_of({"inc", "dec"}) == 0;
    decoder.take_type();
    decoder.take_aligned();
    return [grows, count = decoder[0].value](Warp& warp) {
        const int more = static_cast<int>(warp.uniform(count)) - warp.allowed_registers;
        if (grows ? more < 0 : more > 0) {
            fault("invalid operand: the warp has ", warp.allowed_registers, " registers");
        }
        if (more > warp.cta.free_registers) {
            warp.block();
            return;
        }
        warp.allowed_registers += more;
        warp.cta.free_registers -= more;
        warp.cta.wake();
    };
}

}  // namespace

Action decode_control(Decoder& decoder) {
    const std::string_view name = decoder.name();
    if (name == "bra") {
        decoder.take("uni");
        return [target = decoder[0].value](Warp& warp) {
            if (target < 0) {
                warp.jump(warp.active, static_cast<int>(warp[target][0]));
                return;
            }
            for (const int lane : LanesOf{warp.active}) {  // a function returns
                warp.jump(1U << lane, static_cast<int>(warp[target][lane]));
            }
        };
    }
    if (name == "brx") {
        decoder.take("idx");
        decoder.take("uni");
        return [index = decoder[0].value, &targets = decoder[1].items](Warp& warp) {
            for (const int lane : LanesOf{warp.active}) {
                warp.jump(1U << lane, static_cast<int>(warp[targets.at(static_cast<u32>(warp[index][lane]))][0]));
            }
        };
    }
    if (name == "ret" || name == "exit") {
        return [](Warp& warp) { warp.exit(); };
    }
    if (name == "trap") {
        return [](Warp& /*warp*/) { fault("trap"); };
    }
    if (name == "nanosleep") {
        decoder.take_type();
        return [](Warp& warp) { warp.poll(); };
    }
    if (name == "activemask") {
        decoder.take_type();
        return [target = decoder[0].value](Warp& warp) {
            for (const int lane : LanesOf{warp.active}) {
                warp.write(target, lane, warp.active);
            }
        };
    }
    if (name == "shfl" || name == "vote" || name == "redux" || name == "match" || name == "elect") {
        return collective(decoder);
    }
    if (name == "setmaxnreg") {
        return set_register_count(decoder);
    }
    if (name == "griddepcontrol") {
        const bool waits = decoder.take_one_of({"wait", "launch_dependents"}) == 0;
        return [waits](Warp& warp) { warp.clock.follows_previous_grid |= waits; };
    }
    return {};
}

}  // namespace simulator
