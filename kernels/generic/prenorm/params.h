// Parameters of the hyper-connection GEMM: d = a * transpose(b), with the sum of squares of each row of a.
#pragma once

#include "kernels/common/arithmetic.h"
#include "kernels/common/fields.h"
#include "kernels/common/matrix_view.h"
#include "kernels/common/schedule/grouping.h"

namespace gemmsmith {

// The range of K that each of the caller's splits covers, in blocks of 64. The first splits get the remainder.
class SplitRuns {
public:
    constexpr SplitRuns(int k, int splits)
        : k_(k), blocks_(ceil_div(k, kBlock) / splits), longer_(ceil_div(k, kBlock) % splits) {}

    [[nodiscard]] constexpr Span of(int split) const { return {start(split), start(split + 1) - start(split)}; }

private:
    static constexpr int kBlock = 64;

    [[nodiscard]] constexpr int start(int split) const {
        return smaller((split * blocks_ + smaller(split, longer_)) * kBlock, k_);
    }

    int k_;
    int blocks_;
    int longer_;
};

// The tile of d that a CTA computes at a time.
struct PrenormConfig {
    int rows = 16;             // 16, 32, 64 or 128
    int columns = 8;           // a multiple of 8
    bool has_clusters = true;  // if not, the kernel also keeps within the shared memory of the smallest SM
    GEMMSMITH_FIELDS(rows, columns, has_clusters)

    constexpr bool operator==(const PrenormConfig&) const = default;

    static constexpr int kThreads = 256;
    static constexpr int kWarpDepth = 32;  // the elements of K that a warp takes from a stage

    // A CTA with 32 columns needs over half of an SM's registers.
    [[nodiscard]] constexpr int max_ctas_per_sm() const { return has_clusters && columns <= 24 ? 2 : 1; }
    [[nodiscard]] constexpr int warp_rows() const { return smaller(rows, 32); }
    [[nodiscard]] constexpr int warps_along_k() const { return kThreads / 32 / (rows / warp_rows()); }
    [[nodiscard]] constexpr int depth() const { return kWarpDepth * warps_along_k(); }
    [[nodiscard]] constexpr int a_bytes() const { return rows * depth() * 2; }
    [[nodiscard]] constexpr int stage_bytes() const { return a_bytes() + columns * depth() * 4; }
    [[nodiscard]] constexpr int shared_bytes_of_sm() const { return (has_clusters ? 226 : 99) * 1024; }
    [[nodiscard]] constexpr int stages() const { return shared_bytes_of_sm() / max_ctas_per_sm() / stage_bytes(); }
    [[nodiscard]] constexpr int shared_bytes() const { return stages() * stage_bytes(); }

    // What a CTA adds up for a tile: each row of d, followed by its sum of squares.
    [[nodiscard]] constexpr int totals_pitch() const { return columns + 1; }
    [[nodiscard]] constexpr int totals() const { return rows * totals_pitch(); }
};

struct PrenormGrid {
    int tiles_across = 1;
    int tiles = 1;      // of all splits
    int clusters = 1;   // in the launch
    int cluster = 1;    // the CTAs that share a tile's K, from 1 to 8
    int k_per_cta = 0;  // the most of K that one of them takes, in whole stages
    bool pdl_trigger = true;
};

struct PrenormParams {
    TypedView a;         // BF16 [m, k]
    TypedView b;         // FP32 [n, k]
    MatrixView d;        // FP32 [splits, m, n], with contiguous rows
    MatrixView squares;  // FP32 [splits, m]
    int m;
    int n;
    int splits;
    SplitRuns split_runs;
    PrenormGrid grid;
};

}  // namespace gemmsmith
