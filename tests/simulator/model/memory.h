// Turns a kernel's addresses into host memory, and refuses those that are out of bounds.
#pragma once

#include <map>
#include <optional>

#include "ordering.h"

namespace simulator {

struct Cta;
struct Warp;

constexpr u8 kPoison = 0xff;    // fresh memory is NaN in every floating-point type
constexpr int kRankShift = 24;  // a shared address holds its CTA's rank from this bit on

enum class Space { kGlobal, kShared, kCluster, kLocal, kParameter, kGeneric };

// A global address is the host's own. The other spaces have windows above those, among the generic addresses.
constexpr int kWindowShift = 56;
constexpr u64 window_of(Space space) {
    return static_cast<u64>(space == Space::kShared ? Space::kCluster : space) << kWindowShift;
}

struct Allocation {
    u64 bytes;
    History history;
    std::optional<History> of_previous_grid;
};

// The memory that kernels may touch.
class GlobalMemory {
public:
    // Ranges that overlap become one.
    void add(const void* start, u64 bytes);
    void remove(const void* start);
    void start_next_grid();

    // The one that holds all the bytes, with its address; or null.
    std::pair<const u64, Allocation>* find(u64 address, u64 bytes);
    [[nodiscard]] std::string describe_miss(u64 address) const;

private:
    std::map<u64, Allocation> allocations_;
};

// Bytes that are known to exist.
struct Span {
    u8* data = nullptr;
    u64 bytes = 0;
    History* history = nullptr;  // null where no race is possible, or none is looked for
    u64 offset = 0;              // in the history. Of shared memory, the address without the rank
    Cta* owner = nullptr;        // of shared memory
    const Allocation* allocation = nullptr;

    // Checks that the access races with no other, and records it.
    void record(const Warp& warp, const Access& access) const;
    void finish(const Access& access, u32 time) const;
};

Span locate(Warp& warp, int lane, Space space, u64 address, u64 bytes, u64 alignment);
Span locate_shared(Cta& cta, u32 address, u64 bytes);

constexpr int kChunkBytes = 16;  // what a swizzle moves

// Where the 16 bytes at `address` lie in a tile whose rows are swizzled over `span` bytes. A span of 16 changes
// nothing.
constexpr u32 swizzled(u32 address, u32 span) {
    return address ^ (address >> 3 & (span - 16));
}

}  // namespace simulator
