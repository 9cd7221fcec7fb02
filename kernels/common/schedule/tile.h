#pragma once

namespace gemmsmith {

// Which of a tile's two MMA subtiles a CTA computes. It is both, except in a split tail wave.
enum class Part : unsigned char { kWhole, kFirstSubtile, kSecondSubtile };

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

    [[nodiscard]] constexpr bool exists() const { return blocks >= 0; }
};

}  // namespace gemmsmith
