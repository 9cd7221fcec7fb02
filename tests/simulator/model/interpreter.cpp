// Runs one warp. Where its lanes have diverged, those at the earliest instruction go first, so that the others are
// caught up with. Lanes also wait for each other at every `.sync` or `.aligned` instruction.
#include "interpreter.h"

#include <algorithm>

#include "instructions/decoder.h"

namespace simulator {
namespace {

constexpr int kPollsBeforeYielding = 4;

void merge_paths(std::vector<Path>& paths) {
    for (std::size_t i = paths.size(); i-- > 0;) {
        for (std::size_t earlier = 0; earlier < i && paths[i].lanes != 0; ++earlier) {
            if (paths[earlier].pc == paths[i].pc) {
                paths[earlier] = {paths[i].pc, paths[earlier].lanes | paths[i].lanes};
                paths[i].lanes = 0;
            }
        }
        if (paths[i].lanes == 0) {
            paths.erase(paths.begin() + static_cast<i64>(i));
        }
    }
}

u32 absent_members(const Warp& warp, const Instruction& instruction, const Path& path) {
    if (!instruction.members || path.lanes == warp.alive) {
        return 0;
    }
    u32 members = 0;
    for (const int lane : LanesOf{warp.active}) {
        members |= warp[*instruction.members][lane];
    }
    return members & warp.alive & ~path.lanes;
}

// The lanes of a __syncwarp() may each be at another one.
bool meet_at_other_syncs(Warp& warp, u32 absent) {
    const auto syncs = [&](const Path& path) { return warp.grid.kernel.code[path.pc].opcode == "bar.warp.sync"; };
    const u32 members = absent | warp.active;
    const auto is_ready = [&](const Path& path) { return (path.lanes & members) == 0 || syncs(path); };
    if (!std::ranges::all_of(warp.paths, is_ready)) {
        return false;
    }
    for (Path& path : warp.paths) {
        if ((path.lanes & members) != 0) {
            path = {path.pc + 1, path.lanes};
        }
    }
    return true;
}

// A wgmma's results are computed at once, so this is what keeps a kernel from using them before its wait. A
// `mov` passes that duty on to its target, since ptxas gives both the same register.
void track_registers(Warp& warp, const Instruction& instruction) {
    const std::vector<Operand>& operands = instruction.operands;
    if (operands.empty() || instruction.opcode.starts_with("wgmma")) {
        return;
    }
    const bool moves = instruction.opcode.starts_with("mov.");
    RegisterUse result{.needs_fences = moves ? 0 : warp.wgmma_fences + 1};
    for (std::size_t i = 1; i < operands.size(); ++i) {
        for (const Register name : operands[i].items) {
            const RegisterUse use = name >= 0 ? warp.register_uses[name] : RegisterUse{};
            if (moves) {
                result = {std::max(result.busy_until, use.busy_until), std::max(result.needs_fences, use.needs_fences)};
            } else if (use.busy_until > warp.finished_groups) {
                fault("missing wait: a register is read while a wgmma may still write it");
            }
        }
    }
    for (const Register name : operands[0].items) {
        if (name >= 0 && !operands[0].is_address) {
            warp.register_uses[name] = result;
        }
    }
}

void step(Warp& warp, std::size_t chosen) {
    const Path path = warp.paths[chosen];
    warp.pc = path.pc;
    Instruction& instruction = warp.grid.kernel.code[path.pc];
    warp.active = instruction.guard ? path.lanes & warp.lanes_where(*instruction.guard) : path.lanes;
    if (warp.active == 0) {
        ++warp.paths[chosen].pc;
        return;
    }
    if (!instruction.action) {
        decode(instruction);
        instruction.may_read_anything = std::ranges::any_of(
            warp.grid.kernel.places_of(path.pc),
            [&](const std::string& place) { return warp.grid.launch.tolerated_reads.contains(place); });
    }
    if (const u32 absent = absent_members(warp, instruction, path)) {
        warp.paths[chosen].waits = !meet_at_other_syncs(warp, absent);
        return;
    }
    if (instruction.needs_whole_warp && warp.active != kAllLanes) {
        fault("divergence: only ", std::popcount(warp.active), " lanes run an instruction that needs all 32");
    }
    if (!warp.register_uses.empty()) {
        track_registers(warp, instruction);
    }
    warp.leaving = 0;
    warp.is_blocked = false;
    instruction.action(warp);
    if (warp.is_blocked) {
        warp.paths[chosen].waits = true;
        return;
    }
    const bool yields = warp.polls >= kPollsBeforeYielding;
    if (yields) {
        warp.polls = 0;
        warp.is_polling = true;
    }
    warp.paths[chosen] = {path.pc + 1, path.lanes & ~warp.leaving, yields};
}

}  // namespace

bool interpret(Warp& warp, int count) {
    std::vector<Path>& paths = warp.paths;
    for (; count > 0; --count) {
        std::size_t chosen = paths.size();
        for (std::size_t i = 0; i < paths.size(); ++i) {
            if (!paths[i].waits && (chosen == paths.size() || paths[i].pc < paths[chosen].pc)) {
                chosen = i;
            }
        }
        if (chosen == paths.size()) {
            return false;
        }
        step(warp, chosen);
        if (paths.size() > 1 || paths[0].lanes == 0) {
            merge_paths(paths);
        }
    }
    return !paths.empty();
}

}  // namespace simulator
