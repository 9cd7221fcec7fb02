#include "memory.h"

#include <algorithm>

#include "machine.h"

namespace simulator {
namespace {

Span within(u8* start, u64 size, u64 address, u64 bytes, const char* name) {
    if (address > size || bytes > size - address) {
        fault("out of bounds: ", bytes, " bytes at ", address, " of ", name, ", which has ", size);
    }
    return {start + address, bytes};
}

Span locate_global(Grid& grid, u64 address, u64 bytes) {
    auto* found = grid.memory.find(address, bytes);
    if (found == nullptr) {
        fault("out of bounds: ", bytes, " bytes of global memory ", grid.memory.describe_miss(address));
    }
    return {.data = reinterpret_cast<u8*>(address),
            .bytes = bytes,
            .history = grid.launch.checks_races ? &found->second.history : nullptr,
            .offset = address - found->first / 4 * 4,
            .allocation = &found->second};
}

}  // namespace

void GlobalMemory::add(const void* start, u64 bytes) {
    u64 first = reinterpret_cast<u64>(start);
    u64 end = first + bytes;
    for (auto other = allocations_.begin(); other != allocations_.end();) {
        if (other->first < end && first < other->first + other->second.bytes) {
            first = std::min(first, other->first);
            end = std::max(end, other->first + other->second.bytes);
            other = allocations_.erase(other);
        } else {
            ++other;
        }
    }
    allocations_.emplace(first, Allocation{end - first, {Memory::kGlobal, end - first}});
}

void GlobalMemory::remove(const void* start) {
    allocations_.erase(reinterpret_cast<u64>(start));
}

void GlobalMemory::start_next_grid() {
    for (auto& [address, allocation] : allocations_) {
        allocation.of_previous_grid = std::move(allocation.history);
        allocation.history = {Memory::kGlobal, allocation.bytes};
    }
}

std::pair<const u64, Allocation>* GlobalMemory::find(u64 address, u64 bytes) {
    auto found = allocations_.upper_bound(address);
    if (found == allocations_.begin()) {
        return nullptr;
    }
    --found;
    return bytes <= found->second.bytes && address - found->first <= found->second.bytes - bytes ? &*found : nullptr;
}

std::string GlobalMemory::describe_miss(u64 address) const {
    const auto distance = [&](const auto& entry) {
        const u64 end = entry.first + entry.second.bytes;
        return address < entry.first ? entry.first - address : address - std::min(address, end);
    };
    const auto nearest = std::ranges::min_element(allocations_, {}, distance);
    if (nearest == allocations_.end()) {
        return join("at ", address);
    }
    return join("at offset ", static_cast<i64>(address - nearest->first), " of the nearest tensor or workspace, of ",
                nearest->second.bytes, " bytes");
}

void Span::record(const Warp& warp, const Access& access) const {
    if (history == nullptr || (!access.writes && warp.grid.kernel.code[access.pc].may_read_anything)) {
        return;
    }
    if (allocation != nullptr && !warp.clock.follows_previous_grid) {
        if (access.writes) {
            fault("missing wait: global memory is written before griddepcontrol.wait");
        }
        if (!access.is_strong && allocation->of_previous_grid->was_written(offset, bytes)) {
            fault("missing wait: what the previous kernel writes is read before griddepcontrol.wait");
        }
    }
    history->add(offset, bytes, access, warp.clock);
}

void Span::finish(const Access& access, u32 time) const {
    if (history != nullptr) {
        history->finish(offset, bytes, access, time);
    }
}

Span locate_shared(Cta& cta, u32 address, u64 bytes) {
    if (cta.running_warps == 0) {
        fault("missing wait: the shared memory belongs to CTA ", cta.number, ", which has exited");
    }
    if (address < kFirstSharedAddress || address + bytes > cta.shared.size()) {
        fault("out of bounds: ", bytes, " bytes at ", address, " of shared memory, which lies from ",
              kFirstSharedAddress, " to ", cta.shared.size());
    }
    return {&cta.shared[address], bytes, cta.cluster.grid.launch.checks_races ? &cta.history : nullptr, address, &cta};
}

Span locate(Warp& warp, int lane, Space space, u64 address, u64 bytes, u64 alignment) {
    if ((address & (alignment - 1)) != 0) {
        fault("misaligned address: lane ", lane, " is ", address % alignment, " bytes past a multiple of ", alignment);
    }
    if (space == Space::kGeneric) {
        const u64 window = address >> kWindowShift;
        space = window < static_cast<u64>(Space::kGeneric) ? static_cast<Space>(window) : Space::kGlobal;
        address -= window_of(space);
    }
    const u32 narrow = address;
    if (space == Space::kGlobal) {
        return locate_global(warp.grid, address, bytes);
    }
    if (space == Space::kParameter) {
        std::vector<u8>& parameters = warp.grid.launch.parameters;
        return within(parameters.data(), parameters.size(), narrow, bytes, "the parameters");
    }
    if (space == Space::kLocal) {
        const u64 size = warp.grid.kernel.local_bytes;
        return within(warp.local_memory.data() + lane * size, size, narrow, bytes, "local memory");
    }
    const u32 rank = narrow >> kRankShift;
    if (space == Space::kShared ? rank != warp.cta.rank : rank >= warp.cta.cluster.ctas.size()) {
        fault("out of bounds: the shared address ", narrow, " is in the CTA of rank ", rank, ", which is not ",
              space == Space::kShared ? "this one" : "in the cluster");
    }
    return locate_shared(rank == warp.cta.rank ? warp.cta : warp.cta.cluster.ctas[rank], low_bits(narrow, kRankShift),
                         bytes);
}

}  // namespace simulator
