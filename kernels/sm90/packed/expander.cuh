// The warpgroup that expands b for wide_gemm.cuh. Each warp takes two slabs of each stage, and writes their E4M3 into a
// ring of three buffers, in the swizzle that wgmma reads.
#pragma once

#include "kernels/sm90/packed/fragments.cuh"
#include "kernels/sm90/packed/pipeline.cuh"

namespace gemmsmith::sm90::packed {

// One warp's position in the ring of buffers. A buffer's barrier counts the expander's warps.
class BufferRing {
public:
    DEVICE_INLINE explicit BufferRing(const GemmParams& params) : params_(params) {}

    [[nodiscard]] DEVICE_INLINE u32 buffer() const {
        return shared_base() + params_.layout.staging + index_ * kExpandedBytes;
    }
    [[nodiscard]] DEVICE_INLINE ptx::Barrier expanded() const {
        return barrier_at(control_of(params_).expanded[index_]);
    }
    DEVICE_INLINE void wait_until_expanded() const { expanded().wait(parity_); }

    DEVICE_INLINE void advance() {
        const bool wraps = index_ == kExpandedBuffers - 1;
        index_ = wraps ? 0 : index_ + 1;
        parity_ ^= wraps ? 1 : 0;
    }

private:
    const GemmParams& params_;
    int index_ = 0;
    u32 parity_ = 0;
};

// For the CTA's tile of this number: for each pair of columns their factors, alpha times the base, and their biases.
DEVICE_INLINE u32 column_table(const GemmParams& params, u32 tile) {
    return shared_base() + params.layout.staging + kExpandedBuffers * kExpandedBytes +
           tile % kColumnTables * kColumnTableBytes;
}

// A bit for each of a wide tile's eight slabs that does not fold. The whole warp calls it.
DEVICE_INLINE u32 exact_slabs_in(u32 headers) {
    return __ballot_sync(kAllLanes, ptx::load_shared_8(headers + lane_index() % 8 * prepacked::kRecordBytes + 1) != 0);
}

template <const Config& config>
class Expander {
public:
    DEVICE_INLINE Expander(const GemmParams& params, int warp)
        : params_(params),
          ring_(params.layout.staging),
          consumed_(params.layout.staging),
          buffers_(params),
          first_slab_(kSlabs * warp) {}

    DEVICE_INLINE void run() {
        const int lane = lane_index();
        const u32 codes = opaque(kLayout.codes + first_slab_ * prepacked::kBlockBytes + 16 * lane);
        const u32 record = opaque(kLayout.records + first_slab_ * prepacked::kRecordBytes + lane / 4 * 8);
        const u32 matrix_row =
            opaque((prepacked::kSlabRows * first_slab_ + lane % 16) * kScaleBlock + 16 * (lane / 16 ^ lane % 8));
        TileQueue queue(params_);
        ptx::pdl_wait();
#pragma unroll 1
        for (int unused_buffers = kExpandedBuffers;;) {
            const Tile tile = queue.pop();
            int blocks = uniform(tile.blocks);
            if (blocks < 0) {
                return;
            }
            if constexpr (config.store == Store::kVectorsWithC) {
                prefetch_c(tile);
            }
            u32 exact_slabs = 0;
#pragma unroll 1
            for (bool opens_tile = true; blocks > 0; --blocks, opens_tile = false) {
                // A buffer is free once the stage that it was made from is.
                if (unused_buffers > 0) {
                    --unused_buffers;
                } else {
                    consumed_.wait_until_released();
                    consumed_.advance();
                }
                ring_.wait_until_full();
                if (opens_tile) {
                    exact_slabs = exact_slabs_in(ring_.stage() + kLayout.headers) >> first_slab_;
                    write_columns(column_table(params_, queue.count() - 1), tile.column, exact_slabs);
                }
                unrolled<kSlabs>([&](auto slab) {
                    expand_slab(ring_.stage() + codes + slab * prepacked::kBlockBytes,
                                ring_.stage() + record + slab * prepacked::kRecordBytes,
                                buffers_.buffer() + matrix_row + slab * prepacked::kSlabRows * kScaleBlock,
                                (exact_slabs >> slab & 1) == 0);
                });
                ptx::fence_proxy_async();
                __syncwarp();
                buffers_.expanded().arrive_once();
                buffers_.advance();
                ring_.advance();
            }
        }
    }

private:
    static constexpr StageLayout kLayout{config};
    static constexpr int kSlabs = 2;

    // Into L2, so that the epilogue does not wait for memory.
    DEVICE_INLINE void prefetch_c(const Tile& tile) const {
        const int bytes = 2 * smaller(config.tiling.n(), params_.schedule.n - tile.column);
#pragma unroll 1
        for (int row = first_slab_ / kSlabs * 32 + lane_index(); row < tile.rows && bytes > 0; row += 128) {
            const u8* from = params_.output.c_row(0, tile.row + row) + 2 * i64{tile.column};
            ptx::prefetch_line(from);
            ptx::prefetch_line(from + bytes - 1);
        }
        __syncwarp();
    }

    // A lane for each of the warp's columns. A bias of -0 changes no sum.
    DEVICE_INLINE void write_columns(u32 table, int first_column, u32 exact_slabs) const {
        using namespace prepacked;
        const OutputParams& output = params_.output;
        const int column = kSlabRows * first_slab_ + lane_index();
        const u32 base = ptx::load_shared_8(ring_.stage() + kLayout.headers + column / kSlabRows * kRecordBytes +
                                            record_offset(column));
        const bool folds = (exact_slabs >> lane_index() / kSlabRows & 1) == 0;
        float bias = -0.0F;
        if (output.bias != nullptr && first_column + column < params_.schedule.n) {
            bias = ptx::to_float(
                ptx::load_bits(output.bias + (first_column + column) * output.bias_stride, output.bias_type),
                output.bias_type);
        }
        const u32 entry = table + column / 2 * 16 + column % 2 * 4;
        ptx::store_shared(entry, output.alpha * (folds ? factor_of_base(base) : 1));
        ptx::store_shared(entry + 8, bias);
        __syncwarp();
    }

    DEVICE_INLINE static void expand_slab(u32 codes, u32 record, u32 to, bool folds) {
        SlabBlock weights;
        weights.read(codes, record);
        if (!folds) {
            weights.shifts = {kUnitShift * 0x01010101, kUnitShift * 0x01010101};
        }
        unrolled<kSteps>([&](auto step) {
            u32 fragment[4];
            weights.expand_step<step>(fragment);
            ptx::store_matrices(to ^ 32 * step, fragment);
        });
    }

    const GemmParams& params_;
    StageRing<config> ring_;
    StageRing<config> consumed_;  // three stages behind
    BufferRing buffers_;
    int first_slab_;
};

}  // namespace gemmsmith::sm90::packed
