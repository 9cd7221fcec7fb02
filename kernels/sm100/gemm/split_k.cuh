// Cluster split-K. Each CTA leaves its partial tile in its own shared memory, and then adds up a share of the rows from
// all of them, in rank order. So the bits depend neither on timing nor on who adds. A cluster has only one tile.
#pragma once

#include "kernels/sm100/gemm/main_loop.cuh"

namespace gemmsmith::sm100 {

// Leaves this CTA's share of the tile's `rows` in `sums`, and returns where that share ends.
template <const GemmConfig& config>
DEVICE_INLINE int reduce_split_k(Sums<config>& sums, int rows, int split_k) {
    constexpr int kRows = Sums<config>::kRows;
    constexpr int kPitch = 4 * kTileColumns;
    constexpr int kLeastShare = 4;
    static_assert(kRows == config.tiling.m && kRows * kPitch <= sizeof(Shared<config>::tiles));
    // The last accumulator is complete, so nothing reads or writes the stages' tiles any more.
    const u32 column = shared_address(shared_of<config>().tiles) + 4 * sums.column;
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
        ptx::store_shared(column + row * kPitch, sums.values[row]);
        sums.values[row] = 0;
    }
    ptx::publish_to_cluster();

    const int share = round_up(ceil_div(rows, split_k), kLeastShare);
    sums.row = ptx::cluster_rank() * share;
    const int end = smaller(sums.row + share, rows);
#pragma unroll
    for (int first = 0; first < kRows / 2; first += kLeastShare) {
        // Each round has eight loads in flight, since a load from another SM takes about 200 cycles.
#pragma unroll 1
        for (int rank = 0; rank < split_k && sums.row + first < end; rank += 2) {
            const bool has_second = rank + 1 < split_k;
            const u32 place = column + (sums.row + first) * kPitch;
            const u32 from[2] = {ptx::address_in_cta(place, rank),
                                 ptx::address_in_cta(place, rank + (has_second ? 1 : 0))};
            float parts[2][kLeastShare];
            unrolled<2 * kLeastShare>(
                [&](auto i) { parts[i % 2][i / 2] = ptx::load_from_cta(from[i % 2] + i / 2 * kPitch); });
#pragma unroll
            for (int i = 0; i < kLeastShare; ++i) {
                sums.values[first + i] = sums.values[first + i] + parts[0][i] + (has_second ? parts[1][i] : 0);
            }
        }
    }
    return end;
}

}  // namespace gemmsmith::sm100
