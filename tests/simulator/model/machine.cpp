#include "machine.h"

#include <algorithm>
#include <cstdlib>

namespace simulator {
namespace {

Extent position(u32 index, const Extent& extent) {
    return {index % extent[0], index / extent[0] % extent[1], index / extent[0] / extent[1]};
}

Extent clusters_in(const Launch& launch) {
    return {launch.grid[0] / launch.cluster[0], launch.grid[1] / launch.cluster[1], launch.grid[2] / launch.cluster[2]};
}

u32 warps_per_cta(const Launch& launch) {
    return (volume(launch.block) + kLanes - 1) / kLanes;
}

u64 special_register(std::string_view name, const Warp& warp, u32 lane) {
    const Launch& launch = warp.grid.launch;
    const Cta& cta = warp.cta;
    const std::initializer_list<std::pair<std::string_view, Extent>> vectors = {
        {"%tid.", position(warp.index * kLanes + lane, launch.block)},
        {"%ntid.", launch.block},
        {"%ctaid.", cta.id},
        {"%nctaid.", launch.grid},
        {"%clusterid.", cta.cluster.id},
        {"%nclusterid.", clusters_in(launch)},
        {"%cluster_ctaid.", position(cta.rank, launch.cluster)},
        {"%cluster_nctaid.", launch.cluster}};
    for (const auto& [prefix, value] : vectors) {
        if (name.starts_with(prefix)) {
            return value.at(name.back() - 'x');
        }
    }
    const std::initializer_list<std::pair<std::string_view, u32>> scalars = {
        {"%laneid", lane},
        {"%warpid", warp.index},
        {"%cluster_ctarank", cta.rank},
        {"%cluster_nctarank", volume(launch.cluster)},
        {"%smid", (cta.cluster.slot * volume(launch.cluster) + cta.rank) % launch.sms},
        {"%nsmid", launch.sms},
        {"%dynamic_smem_size", launch.dynamic_shared_bytes},
        {"%lanemask_eq", 1U << lane},
        {"%lanemask_lt", low_bits(kAllLanes, lane)},
        {"%lanemask_le", low_bits(kAllLanes, lane + 1)},
        {"%lanemask_ge", ~low_bits(kAllLanes, lane)},
        {"%lanemask_gt", ~low_bits(kAllLanes, lane + 1)}};
    for (const auto& [spelling, value] : scalars) {
        if (name == spelling) {
            return value;
        }
    }
    fault("unknown special register ", name);
}

}  // namespace

// A warp uses only its own part of the kernel's many registers, and calloc touches no page before that.
Warp::Warp(Cta& owner, int number)
    : cta(owner),
      grid(owner.cluster.grid),
      index(number),
      agent(2 * (owner.number * warps_per_cta(grid.launch) + number)),
      registers(static_cast<Lanes*>(std::calloc(grid.kernel.registers, sizeof(Lanes))), std::free),
      constants(grid.kernel.constants.data()),
      local_memory(std::size_t{kLanes} * grid.kernel.local_bytes, kPoison),
      alive(low_bits(kAllLanes, volume(grid.launch.block) - number * kLanes)),
      paths{{grid.kernel.start, alive}},
      allowed_registers(grid.kernel.entry_registers()),
      register_uses(grid.kernel.has_wgmma ? grid.kernel.registers : 0) {
    clock.advance(agent, 1);
    clock.follows_previous_grid = !grid.launch.dependent;
    for (const Preset& preset : grid.kernel.presets) {
        for (int lane = 0; lane < kLanes; ++lane) {
            write(preset.target, lane,
                  preset.name.empty() ? cta.rank << kRankShift | preset.shared_address
                                      : special_register(preset.name, *this, lane));
        }
    }
}

void Warp::write(Register name, const Lanes& values) {
    if (active == kAllLanes) {
        registers[name] = values;
        return;
    }
    for (const int lane : LanesOf{active}) {
        registers[name][lane] = values[lane];
    }
}

u32 Warp::uniform(Register name) const {
    const u32 value = (*this)[name][*LanesOf{active}];
    for (const int lane : LanesOf{active}) {
        if (static_cast<u32>((*this)[name][lane]) != value) {
            fault("invalid operand: lane ", lane, " passes another value than the first, and all must pass the same");
        }
    }
    return value;
}

u32 Warp::lanes_where(const Operand& predicate) const {
    const Lanes& values = (*this)[predicate.value];
    u64 lanes = 0;
    for (u64 lane = 0; lane < kLanes; ++lane) {
        lanes |= (values[lane] & 1) << lane;
    }
    return predicate.negated ? ~lanes : lanes;
}

Access Warp::access(bool writes) const {
    return {.agent = agent, .time = time(), .pc = static_cast<u32>(pc), .writes = writes};
}

Access Warp::unfinished_access(bool writes, bool in_async_proxy) const {
    Access made = access(writes);
    made.time = Access::kUnfinished;
    made.in_async_proxy = in_async_proxy;
    return made;
}

Access Warp::tensor_access(bool writes, bool in_async_proxy) const {
    Access made = unfinished_access(writes, in_async_proxy);
    made.agent = tensor_agent();
    made.time = open_group;
    return made;
}

void Warp::release(Clock& into) {
    into.merge(clock);
    clock.advance(agent, time() + 1);
}

void Warp::jump(u32 lanes, int target) {
    if (lanes != 0) {
        leaving |= lanes;
        paths.push_back({target, lanes});
    }
}

void Warp::exit() {
    leaving |= active;
    alive &= ~active;
    for (Path& path : paths) {
        path.waits = false;  // it may have waited for these lanes
    }
    note_progress();
}

void Warp::note_progress() {
    ++grid.progress;
    polls = 0;
}

Cta::Cta(Cluster& owner, u32 rank_in_cluster)
    : cluster(owner),
      rank(rank_in_cluster),
      number(owner.number * volume(owner.grid.launch.cluster) + rank),
      id(position(rank, owner.grid.launch.cluster)),
      shared(owner.grid.kernel.dynamic_shared_address + owner.grid.launch.dynamic_shared_bytes, kPoison),
      history(Memory::kShared, shared.size()),
      running_warps(warps_per_cta(owner.grid.launch)) {
    for (std::size_t axis = 0; axis < id.size(); ++axis) {
        id[axis] += cluster.id[axis] * cluster.grid.launch.cluster[axis];
    }
    for (u32 warp = 0; warp < running_warps; ++warp) {
        warps.emplace_back(*this, warp);
    }
}

void Cta::wake() {
    for (Warp& warp : warps) {
        for (Path& path : warp.paths) {
            path.waits = false;
        }
        if (warp.alive != 0 && !warp.is_runnable) {
            warp.is_runnable = true;
            cluster.grid.runnable.push_back(&warp);
        }
    }
}

Mbarrier& Cta::mbarrier(u32 address) {
    if (running_warps == 0) {
        fault("missing wait: the mbarrier at ", address, " belongs to CTA ", number, ", which has exited");
    }
    const auto found = mbarriers.find(address);
    if (found == mbarriers.end()) {
        fault("missing wait: CTA ", number, " has no initialised mbarrier at ", address);
    }
    return found->second;
}

void Cta::arrive(u32 address, int arrivals, i64 bytes, const Clock& clock) {
    constexpr i64 kMostBytes = (1 << 20) - 1;
    Mbarrier& barrier = mbarrier(address);
    barrier.pending -= arrivals;
    barrier.pending_bytes += bytes;
    if (barrier.pending < 0 || std::abs(barrier.pending_bytes) > kMostBytes) {
        fault("invalid operand: the mbarrier at ", address, " of CTA ", number, " would be left with ", barrier.pending,
              " of ", barrier.expected, " arrivals and ", barrier.pending_bytes, " bytes to come");
    }
    barrier.arrived.merge(clock);
    ++cluster.grid.progress;
    if (barrier.pending == 0 && barrier.pending_bytes == 0) {
        barrier.pending = barrier.expected;
        barrier.completed = barrier.arrived;
        ++barrier.phase;
        if (barrier.is_awaited) {
            barrier.is_awaited = false;
            wake();
        }
    }
}

void Cta::try_to_complete(Barrier& barrier) {
    if (barrier.arrivals > 0 && barrier.arrivals == (barrier.threads ? *barrier.threads / kLanes : running_warps)) {
        barrier = {.phase = barrier.phase + 1,
                   .result = {barrier.votes, barrier.voters},
                   .completed = std::move(barrier.arrived)};
        wake();
    }
}

Cluster::Cluster(Grid& owner, u32 cluster_number, u32 place)
    : grid(owner), number(cluster_number), slot(place), id(position(number, clusters_in(owner.launch))) {
    for (u32 rank = 0; rank < volume(grid.launch.cluster); ++rank) {
        ctas.emplace_back(*this, rank);
    }
}

}  // namespace simulator
