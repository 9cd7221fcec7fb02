// The warp that fills the stages with tiles of a and b, by TMA. With small tiles its loop over K limits the kernel. So
// one thread runs it, and every decision that can be is taken once for a whole tile.
#pragma once

#include "kernels/ptx/tma.cuh"
#include "kernels/sm90/gemm/pipeline.cuh"
#include "kernels/sm90/gemm/residual.cuh"
#include "kernels/sm90/gemm/swiglu_epilogue.cuh"
#include "kernels/sm90/gemm/tile_counter.cuh"

namespace gemmsmith::sm90 {

struct KPosition {
    int k;
    int term = 0;  // the group, where groups are summed
};

// Where one operand's tile comes from, and where it goes in a stage.
template <int kRows, bool kTransposed, int kOffset, int kRowBytes = kBlockBytes>
struct TileSource {
    const TensorMap* map;
    int row;
    int group;
    int bytes;
    CachePolicy policy;
    bool has_two_boxes;  // the map's box is half a tile
    int first_box = 0;   // the tile's row at which the first box starts
    bool is_edge = false;

    // TMA takes about four times as long to fill a row past the edge with zeros as to load one. So the last tile has a
    // map whose box ends at the edge. A tile wholly past the edge, which no warp reads, loads that same box.
    DEVICE_INLINE void stop_at(const Edge& edge, const TensorMap& edge_map) {
        if (!kTransposed && row >= edge.first_row) {
            map = &edge_map;
            row = edge.last_tile_row;
            bytes = edge.bytes;
            has_two_boxes = false;
            is_edge = true;
        }
    }

    DEVICE_INLINE void keep_only(Part part) {
        if (part != Part::kWhole && !is_edge) {
            first_box = part == Part::kFirstSubtile ? 0 : kRows / 2;
            bytes /= 2;
            has_two_boxes = false;
        }
    }

    // Prefetches into L2 what the CTA will load, or only the first box of a transposed tile.
    DEVICE_INLINE void prefetch(int k, bool multicasts) const {
        ptx::tma_prefetch(*map, origin(row + (multicasts ? ptx::cluster_rank() * (kRows / 2) : 0), {k}), policy);
        if (!multicasts && !kTransposed && has_two_boxes) {
            ptx::tma_prefetch(*map, origin(row + kRows / 2, {k}), policy);
        }
    }

    [[nodiscard]] DEVICE_INLINE ptx::BoxOrigin origin(int first_row, KPosition from) const {
        const int k = kRowBytes == kBlockBytes ? from.k : from.k >> 1;  // the map of FP4 counts bytes
        return {kTransposed ? first_row : k, kTransposed ? k : first_row, group + from.term};
    }

    // A transposed tile is a run of boxes of 64 rows, since the swizzle spans 128 bytes.
    template <bool kMulticast>
    DEVICE_INLINE void load(u32 stage, KPosition from, ptx::Barrier full) const {
        constexpr int kOwnRows = kMulticast ? kRows / 2 : kRows;
        const int first = kMulticast ? ptx::cluster_rank() * kOwnRows : first_box;
#pragma unroll
        for (int box = 0; box < kOwnRows; box += kTransposed ? kMmaRows : kOwnRows) {
            const u32 to = stage + kOffset + (first + box) * kRowBytes;
            const ptx::BoxOrigin at = origin(row + first + box, from);
            if constexpr (kMulticast) {
                ptx::tma_load_multicast(to, *map, at, full, policy);
            } else {
                ptx::tma_load(to, *map, at, full, policy);
            }
        }
        if (!kMulticast && !kTransposed && has_two_boxes) {
            ptx::tma_load(stage + kOffset + kRows / 2 * kRowBytes, *map, origin(row + kRows / 2, from), full, policy);
        }
    }
};

// Stands for an a that does not come by TMA.
struct NoSource {
    static constexpr int bytes = 0;
    static constexpr bool is_edge = false;

    template <bool kMulticast>
    DEVICE_INLINE static void load(u32 /*stage*/, KPosition /*from*/, ptx::Barrier /*full*/) {}
};

template <const GemmConfig& config>
class TileLoader {
public:
    DEVICE_INLINE explicit TileLoader(const GemmParams& params) : params_(params), ring_(params) {}

    DEVICE_INLINE void run() {
        TileQueue queue(params_);
        Tile tile = queue.copy_front();
        if constexpr (config.schedule == Schedule::kDense || (kRowGroups && !config.swiglu())) {
            start_early(tile);
        } else if constexpr (kKGroups) {
            ptx::pdl_wait();  // for the groups' maps
        }
        [[maybe_unused]] int acquired_group = -1;
#pragma unroll 1
        while (tile.exists()) {
            queue.pop_alone();
            if constexpr (kKGroups) {
                if (tile.group != acquired_group) {
                    acquired_group = tile.group;
                    ptx::acquire_map(params_.k_groups[tile.group].a);
                    ptx::acquire_map(params_.k_groups[tile.group].b);
                }
            }
            load(tile);
            if constexpr (config.loads_c_by_tma()) {
                Residual<config>::load(params_, tile, ring_);
            }
            tile = queue.copy_front();
        }

        ptx::pdl_wait_then_trigger(params_.pdl_trigger);  // for a late trigger, and for a CTA that had no tile

        // With multicast the other CTA arrives on this one's barriers, so this CTA must outlive its last release.
        if (params_.schedule.multicast != Multicast::kNone) {
#pragma unroll 1
            for (int stage = 0; stage < params_.layout.buffering.stages; ++stage) {
                ring_.wait_until_empty();
                ring_.advance();
            }
        }
    }

private:
    static constexpr Tiling kTiling = config.tiling;
    static constexpr StageLayout kLayout{config};
    static constexpr bool kKGroups = config.schedule == Schedule::kKGroups;
    static constexpr bool kRowGroups = config.schedule == Schedule::kRowGroups;
    static constexpr bool kBatch = config.has_known_tiles() && !config.has_one_output();
    static constexpr int kShortRows = config.short_box_rows();
    static constexpr int kStep = config.block_elements();
    using SourceA = TileSource<kTiling.m(), config.a_transposed, kLayout.a>;
    using SourceB = TileSource<kTiling.n(), config.b_transposed, kLayout.b, config.b_row_bytes()>;

    [[nodiscard]] DEVICE_INLINE bool multicasts_either() const {
        return kRowGroups && config.can_multicast_a() && params_.schedule.multicast != Multicast::kNone;
    }

    [[nodiscard]] DEVICE_INLINE Multicast multicast_of(const Tile& tile) const {
        if (multicasts_either()) {
            return tile.stacked ? Multicast::kB : Multicast::kA;
        }
        return kRowGroups ? Multicast::kNone : params_.schedule.multicast;
    }

    [[nodiscard]] DEVICE_INLINE NoSource a_of(const Tile& /*tile*/) const requires(!config.loads_a_by_tma()) {
        return {};
    }

    [[nodiscard]] DEVICE_INLINE SourceA a_of(const Tile& tile) const requires(config.loads_a_by_tma()) {
        SourceA a{kKGroups ? &params_.k_groups[tile.group].a : &params_.a,
                  tile.row,
                  kBatch || (kRowGroups && params_.a_is_grouped()) ? tile.group : 0,
                  kTiling.m() * kBlockBytes,
                  CachePolicy::kNormal,
                  multicasts_either()};
        if constexpr (config.has_known_tiles()) {
            a.stop_at(params_.a_edge, params_.a_short);
        }
        return a;
    }

    [[nodiscard]] DEVICE_INLINE GateUpSource<kLayout.b> b_of(const Tile& tile) const requires(config.swiglu()) {
        return {params_, tile};
    }

    [[nodiscard]] DEVICE_INLINE SourceB b_of(const Tile& tile) const requires(!config.swiglu()) {
        SourceB b{kKGroups ? &params_.k_groups[tile.group].b : &params_.b,
                  tile.column,
                  kBatch || kRowGroups ? tile.group : 0,
                  kTiling.n() * config.b_row_bytes(),
                  params_.b_policy,
                  multicasts_either() || (config.tail_splits_b() && params_.schedule.splits_tail)};
        if constexpr (!kKGroups) {
            b.stop_at(params_.b_edge, params_.b_short);
        }
        if constexpr (config.tail_splits_b()) {
            b.keep_only(tile.part);
        }
        return b;
    }

    // Memory would otherwise idle between two small GEMMs, which costs 5% to 11%.
    DEVICE_INLINE void start_early(Tile& tile) {
        if (params_.preload_blocks > 0) {
            preload(tile);
        } else if (!config.guarded && params_.prefetch_blocks > 0) {  // a guard is read after the PDL wait
            prefetch(tile);
        }
    }

    // For weights that are promised to be constant. Loads b into the first stages before the PDL wait, and takes those
    // blocks of K off the tile.
    DEVICE_INLINE void preload(Tile& tile) {
        const auto a = a_of(tile);
        const auto b = b_of(tile);
        const int blocks = smaller(params_.preload_blocks, tile.blocks);
        StageRing<config> early = ring_;
#pragma unroll 1
        for (int block = 0; block < blocks; ++block) {
            early.full().arrive_expecting(a.bytes + b.bytes);
            b.template load<false>(16 * early.tiles(), KPosition{(tile.first_block + block) * kStep}, early.full());
            early.advance();
        }
        wait_for_previous_kernel();
#pragma unroll 1
        for (int block = 0; block < blocks; ++block) {
            a.template load<false>(16 * ring_.tiles(), {tile.first_block * kStep}, ring_.full());
            ring_.advance();
            ++tile.first_block;
            --tile.blocks;
        }
    }

    // Any weights may be prefetched into L2, which is coherent.
    DEVICE_INLINE void prefetch(const Tile& tile) const {
        const auto b = b_of(tile);
        const bool multicasts = config.can_multicast_b() && multicast_of(tile) == Multicast::kB && !b.is_edge;
#pragma unroll 1
        for (int block = 0; block < smaller(params_.prefetch_blocks, tile.blocks); ++block) {
            b.prefetch((tile.first_block + block) * kStep, multicasts);
        }
    }

    DEVICE_INLINE void wait_for_previous_kernel() const {
        ptx::pdl_wait_then_trigger(params_.pdl_trigger && !params_.pdl_trigger_late);
    }

    // Only whole tiles are multicast. Both CTAs see the same rows of that operand, so they agree on which are whole.
    DEVICE_INLINE void load(const Tile& tile) {
        const auto a = a_of(tile);
        const auto b = b_of(tile);
        const bool half_of_b = config.tail_splits_b() && tile.part != Part::kWhole;
        const bool multicasts_a = config.can_multicast_a() && multicast_of(tile) == Multicast::kA && !a.is_edge;
        const bool multicasts_b =
            config.can_multicast_b() && multicast_of(tile) == Multicast::kB && !b.is_edge && !half_of_b;
        const auto load_a = [&](u32 stage, KPosition from, ptx::Barrier full) {
            a.template load<false>(stage, from, full);
        };

        if constexpr (kShortRows > 0) {
            const int rows = round_up(tile.rows, kShortRows);
            if (rows < kTiling.m()) {
                const auto load_short_boxes = [&](u32 stage, KPosition from, ptx::Barrier full) {
#pragma unroll 1
                    for (int row = 0; row < rows; row += kShortRows) {
                        ptx::tma_load(stage + kLayout.a + row * kBlockBytes, params_.a_short,
                                      {from.k, a.row + row, a.group}, full, a.policy);
                    }
                };
                if (multicasts_b) {
                    load_blocks<true>(tile, b, rows * kBlockBytes, load_short_boxes);
                } else {
                    load_blocks<false>(tile, b, rows * kBlockBytes, load_short_boxes);
                }
                return;
            }
        }
        if (multicasts_a) {
            load_blocks<false>(tile, b, a.bytes, [&](u32 stage, KPosition from, ptx::Barrier full) {
                a.template load<true>(stage, from, full);
            });
        } else if (multicasts_b) {
            load_blocks<true>(tile, b, a.bytes, load_a);
        } else {
            load_blocks<false>(tile, b, a.bytes, load_a);
        }
    }

    [[nodiscard]] DEVICE_INLINE KPosition position_of(int k) const {
        if constexpr (config.schedule == Schedule::kSummed) {
            const auto term = static_cast<int>(__umul64hi(k + 1, params_.term_reciprocal));
            return {k - term * params_.term_k, term};
        } else {
            return {k};
        }
    }

    template <bool kMulticastsB, typename LoadA>
    DEVICE_INLINE void load_blocks(const Tile& tile, const auto& b, int a_bytes, const LoadA& load_a) {
        const int first = kKGroups ? 0 : tile.first_block * kStep;  // a group's maps start where it does
        const int end = first + tile.blocks * kStep;
        const bool counts = TileCounter<config>::is_used(params_);
        const ptx::Barrier tile_wanted = barrier_at(control_of(params_).tile_wanted);
        if (counts && tile.blocks < params_.lead_blocks) {
            tile_wanted.arrive_if(true);
        }
        const int asks_at = counts ? end - params_.lead_blocks * kStep : -1;
        wait_for_previous_kernel();  // as late as can be, so that all the work above overlaps that kernel
#pragma unroll 1
        for (int k = first; k < end; k += kStep) {
            if constexpr (config.can_count_tiles()) {
                tile_wanted.arrive_if(k == asks_at);
            }
            const KPosition from = position_of(k);
            ring_.wait_until_empty();
            b.template load<kMulticastsB>(16 * ring_.tiles(), from, ring_.full());
            load_a(16 * ring_.tiles(), from, ring_.full());
            ring_.full().arrive_expecting(a_bytes + b.bytes);
            ring_.advance();
            if constexpr (config.can_accumulate()) {
                prefetch_output(tile, (end - k) / kStep - 1);
            } else if constexpr (config.loads_c_by_tma()) {
                Residual<config>::prefetch(params_, tile, (end - k) / kStep - 1);
            }
        }
    }

    // For a TMA reduction into d. All CTAs end their tiles at about the same time, and if they then had to fetch d from
    // memory, the tensor cores would wait for that burst. So each of the last blocks of K prefetches some rows into L2.
    DEVICE_INLINE void prefetch_output(const Tile& tile, int blocks_left) const {
        const int row = blocks_left * params_.prefetch_rows;
        if (params_.prefetch_rows > 0 && blocks_left < kTiling.m() && row < tile.rows &&
            tile.column < params_.schedule.n) {
            ptx::tma_prefetch(params_.d_rows, {tile.column, tile.row + row, kKGroups || kBatch ? tile.group : 0});
        }
    }

    const GemmParams& params_;
    StageRing<config> ring_;
};

}  // namespace gemmsmith::sm90
