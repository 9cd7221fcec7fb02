// The state of a running kernel: its grid, clusters, CTAs and warps.
#pragma once

#include <deque>
#include <map>
#include <set>

#include "memory.h"
#include "ordering.h"
#include "ptx.h"

namespace simulator {

struct Cta;
struct Cluster;
struct Grid;

using Extent = std::array<u32, 3>;

inline u32 volume(const Extent& extent) {
    return extent[0] * extent[1] * extent[2];
}

// Lanes of a warp that are at the same instruction.
struct Path {
    int pc;
    u32 lanes;
    bool waits = false;
};

// One thread's asynchronous copies that a `wait_group` ends, oldest first.
template <typename Copy>
struct CopyGroups {
    std::deque<Copy> copies;
    u32 committed = 0;  // and so the group of the next copy
};

// A `cp.async`.
struct SmallCopy {
    u32 group;
    u64 number;  // in the order of issue
    Span to;
    const u8* from;
    u32 source_bytes;
    Access access;
    u32 signalled_at = 0;  // the warp's time when it asked an mbarrier to track the copy
};

// A bulk copy to global memory, which reads at one time and writes at a later one.
struct BulkStore {
    u32 group;
    int pc;
    std::function<void(u32 time)> read;  // empty once it has
    std::function<void(u32 time)> write;
};

// What wgmma needs to know of a register.
struct RegisterUse {
    u32 busy_until = 0;    // the group that produces it
    u32 needs_fences = 0;  // how many `wgmma.fence` the warp must have run before a wgmma may read it
};

struct Warp {
    Warp(Cta& owner, int number);

    const Lanes& operator[](Register name) const { return name >= 0 ? registers[name] : constants[~name]; }
    // Sets the active lanes.
    void write(Register name, const Lanes& values);
    void write(Register name, int lane, u64 value) { registers[name][lane] = value; }
    // For an operand that all active lanes must agree on.
    [[nodiscard]] u32 uniform(Register name) const;
    [[nodiscard]] u32 lanes_where(const Operand& predicate) const;
    [[nodiscard]] u64 address(const Operand& operand, int lane) const {
        return (*this)[operand.value][lane] + operand.offset;
    }

    [[nodiscard]] u32 time() const { return clock.of(agent).seen; }
    [[nodiscard]] u32 tensor_agent() const { return agent + 1; }
    [[nodiscard]] Access access(bool writes) const;
    [[nodiscard]] Access unfinished_access(bool writes, bool in_async_proxy) const;
    // An access by the tensor cores, in the group that is open.
    [[nodiscard]] Access tensor_access(bool writes, bool in_async_proxy) const;
    // Puts all that the warp has done and seen before whoever acquires `into`.
    void release(Clock& into);

    // Sends some of the active lanes elsewhere, or out of the kernel.
    void jump(u32 lanes, int target);
    void exit();
    // Has the instruction run again after the CTA's next wake().
    void block() { is_blocked = true; }
    // For what a spin loop does. After a few, with no progress between them, the others go first.
    void poll() { ++polls; }
    void note_progress();

    Cta& cta;
    Grid& grid;
    int index;
    u32 agent;
    std::unique_ptr<Lanes[], void (*)(void*)> registers;
    const Lanes* constants;
    std::vector<u8> local_memory;

    u32 alive;
    std::vector<Path> paths;
    int pc = 0;       // of the running instruction
    u32 active = 0;   // the lanes that run it
    u32 leaving = 0;  // those of them that do not go on to the next
    bool is_blocked = false;
    bool is_runnable = false;
    bool is_polling = false;
    int polls = 0;

    Clock clock;
    std::array<Clock, 2> fenced;       // the clock at the last fence, which relaxed writes release. By Memory
    std::array<Clock, 2> observed;     // what relaxed reads saw, which the next fence acquires
    std::optional<u32> barrier_phase;  // of the named barrier that it waits at
    std::optional<u32> cluster_phase;  // in which it arrived at the cluster's barrier
    int allowed_registers;

    std::vector<CopyGroups<SmallCopy>> small_copies;  // both are for each lane, from their first use
    std::vector<CopyGroups<BulkStore>> bulk_stores;

    std::vector<RegisterUse> register_uses;  // empty if the kernel has no wgmma
    u32 open_group = 1;                      // of wgmma or tcgen05.mma, and so the tensor cores' time
    u32 finished_groups = 0;                 // of wgmma
    u32 wgmma_fences = 0;
    std::array<std::vector<std::pair<Span, Access>>, 2> tensor_memory_accesses;  // unfinished loads, and stores
};

struct Mbarrier {
    int expected;
    int pending;
    i64 pending_bytes = 0;
    u32 phase = 0;
    bool is_awaited = false;
    Clock arrived;
    Clock completed;
};

// A named barrier, or a cluster's.
struct Barrier {
    u32 arrivals = 0;            // of warps
    std::optional<u32> threads;  // without a count it waits for every warp that is left
    u32 phase = 0;
    u32 votes = 0;
    u32 voters = 0;
    std::array<u32, 2> result{};  // those two, as the last phase ended
    Clock arrived;
    Clock completed;
};

struct TensorMemory {
    static constexpr u32 kRows = 128;  // the manual's lanes
    static constexpr u32 kColumns = 512;

    std::vector<u32> cells = std::vector<u32>(std::size_t{kRows} * kColumns, ~0U);
    History history{Memory::kTensor, u64{4} * kRows* kColumns};
    std::map<u32, u32> allocations;  // first column to count
    u32 largest_request = kColumns;
};

struct Cta {
    Cta(Cluster& owner, u32 rank_in_cluster);

    // Lets every blocked warp look again.
    void wake();
    Mbarrier& mbarrier(u32 address);
    void arrive(u32 address, int arrivals, i64 bytes, const Clock& clock);
    // Ends the barrier's phase if all its warps are there.
    void try_to_complete(Barrier& barrier);

    Cluster& cluster;
    u32 rank;
    u32 number;  // in the order of starting
    Extent id;
    std::vector<u8> shared;  // by address
    History history;
    std::deque<Warp> warps;
    u32 running_warps = 0;
    std::array<Barrier, 16> barriers;
    std::map<u32, Mbarrier> mbarriers;
    int free_registers = 0;
    std::set<u64> acquired_maps;
    std::unique_ptr<TensorMemory> tensor_memory;
};

// Asynchronous work that ends by signalling an mbarrier.
struct Signal {
    Warp* warp;
    int pc;
    Cta* cta;
    u32 barrier;
    bool is_in_order;  // with the others of its warp that are
    std::function<void()> finish;
};

struct Cluster {
    Cluster(Grid& owner, u32 cluster_number, u32 place);

    Grid& grid;
    u32 number;
    u32 slot;  // which of the resident clusters it is
    Extent id;
    std::deque<Cta> ctas;
    Barrier barrier;
    std::vector<Signal> signals;
};

struct Launch {
    Extent grid;
    Extent block;
    Extent cluster;
    u32 dynamic_shared_bytes;
    bool dependent;
    u32 sms;
    u32 resident_clusters;
    std::vector<u8> parameters;
    u64 seed;
    bool checks_races;
    std::set<std::string> tolerated_reads;  // each `file:line` whose reads may race, since the values go unused
};

struct Grid {
    Kernel& kernel;
    Launch launch;
    GlobalMemory& memory;
    std::vector<Warp*> runnable;
    std::vector<BulkStore> late_stores;  // whose threads exited without waiting for the write
    u64 progress = 0;                    // counts whatever could end another warp's wait
    u64 copies = 0;
};

}  // namespace simulator
