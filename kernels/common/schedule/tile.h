#pragma once

namespace gemmsmith {

// What a block computes of a tile that has two pieces.
enum class Part : unsigned char { kWhole, kFirstSubtile, kSecondSubtile };

// One step of a block's schedule: a rectangle of d, and the part of K that this block sums for it.
struct alignas(8) Tile {
    int row = 0;
    int column = 0;
    int group = 0;
    int rows = 0;  // that hold results. A tile past the last row or column only keeps its block in step with a pair
    int first_block = 0;
    int blocks = -1;  // of K; negative once the schedule has ended
    Part part = Part::kWhole;
    bool stacked = false;  // with Sharing::kEither: the pair's tiles lie one above the other, and so share b

    [[nodiscard]] constexpr bool exists() const { return blocks >= 0; }
};

}  // namespace gemmsmith
