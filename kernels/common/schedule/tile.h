#pragma once

#include "kernels/common/integers.h"

namespace gemmsmith {

// What a CTA computes of a tile. A split tail wave gives it one MMA subtile, and stream-K the head or the tail of K.
enum class Part : unsigned char { kWhole, kFirstSubtile, kSecondSubtile, kHead, kTail };

// One work item of a CTA: a tile of d, and the range of K that this CTA accumulates for it.
struct alignas(8) Tile {
    int row = 0;
    int column = 0;
    int group = 0;
    int rows = 0;  // that hold results. A tile outside d only keeps its CTA in step with a multicast partner
    int first_block = 0;
    int blocks = -1;  // of K; negative once the schedule has ended
    Part part = Part::kWhole;
    bool stacked = false;  // with Multicast::kEither: the cluster's tiles are one above the other, so b is multicast
    u16 cut = 0;           // numbers the tiles that stream-K cuts

    [[nodiscard]] constexpr bool exists() const { return blocks >= 0; }
};

// For shared memory. NVRTC would copy the whole struct a byte at a time.
constexpr void copy_tile(Tile& to, const Tile& from) {
    to.row = from.row;
    to.column = from.column;
    to.group = from.group;
    to.rows = from.rows;
    to.first_block = from.first_block;
    to.blocks = from.blocks;
    to.part = from.part;
    to.stacked = from.stacked;
    to.cut = from.cut;
}

}  // namespace gemmsmith
