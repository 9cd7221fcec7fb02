// Stream-K: a dense schedule whose clusters all end together, however the tiles divide among them.
//
// One wave of cluster tiles is cut along K, the first of them near its start and the last near its end. The list holds
//
//     whole tiles, in full waves | the *heads* of the cut tiles | the remaining whole tiles | their *tails*
//
// The heads leave the clusters evenly staggered over the time of one tile. The tails then come longest first, to the
// clusters that are free first. That holds whether the list is dealt in turn or by a counter. Every cut tile has two
// partial sums, so the order in which they arrive changes no bit.
#pragma once

#include "kernels/common/schedule/schedule.h"

namespace gemmsmith {

// It needs at least a wave of cluster tiles, two blocks of K, and no wave rotation.
template <typename Counter = NoCounter>
class StreamKSchedule {
public:
    constexpr StreamKSchedule(const ScheduleShape& shape, int cluster, int rank, Counter counter = {})
        : shape_(shape), position_(cluster), stride_(cluster, counter), rank_(rank) {}

    constexpr Tile next() {
        position_ += stride_.advance(shape_);
        const u32 clusters = shape_.clusters;
        const u32 first_cut = (shape_.cluster_tiles / clusters - 1) * clusters;
        const bool is_tail = position_ >= shape_.cluster_tiles;
        const u32 cut = position_ - (is_tail ? shape_.cluster_tiles : first_cut);
        if (is_tail && cut >= clusters) {
            return {};
        }
        Tile tile = tile_of_cta(shape_, shape_.m, first_cut + cut, rank_);
        if (cut < clusters) {
            const int head_blocks = 1 + static_cast<int>((shape_.k_blocks - 1U) * (2 * cut + 1) / (2 * clusters));
            tile.part = is_tail ? Part::kTail : Part::kHead;
            tile.cut = static_cast<u16>(cut * shape_.cluster_size() + rank_);
            tile.first_block = is_tail ? head_blocks : 0;
            tile.blocks = is_tail ? shape_.k_blocks - head_blocks : head_blocks;
        }
        return tile;
    }

private:
    const ScheduleShape& shape_;
    u32 position_;
    Stride<Counter> stride_;
    int rank_;
};

}  // namespace gemmsmith
