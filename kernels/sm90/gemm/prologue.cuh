// Quantises a inside the GEMM. The consumers do it while the first stages of b are on their way, so it costs little.
// The result is *resident*: it stays in shared memory for all the CTA's tiles (ResidentA in layout.h), and the ring of
// stages carries only b. It has the bits that the quantiser and the activation kernel of kernels/generic/ give.
#pragma once

#include "kernels/ptx/quantize.cuh"
#include "kernels/ptx/tma.cuh"
#include "kernels/sm90/gemm/scale_loader.cuh"

namespace gemmsmith::sm90 {

DEVICE_INLINE u32 resident_codes(const GemmParams& params) {
    return shared_base() + params.layout.resident_a;
}

// One row's block of K.
struct RowBlock {
    const u8* source;  // where the row starts
    int source_block;
    int row;  // in the resident a, like the next
    int block;
    float weight = 1;             // of a slot: multiplies the gate's result
    const u8* b_scale = nullptr;  // of a slot: is folded into the block's scale
};

// An SM's schedulers have one consumer warp each, so nothing hides a warp's latencies but its own independent work. A
// thread therefore takes a *batch* of blocks through each step together. One block at a time is limited by the chain of
// shuffles and divisions, and takes 0.4 us on an H200.
template <const GemmConfig& config>
class Prologue {
public:
    DEVICE_INLINE explicit Prologue(const GemmParams& params) : params_(params), prologue_(params.prologue) {}

    // Quantises the blocks locate(0) to locate(count - 1). The whole consumer warpgroup calls it.
    DEVICE_INLINE void run(int count, const auto& locate) const {
#pragma unroll 1
        for (int first = 0; first < count; first += kBatchesInFlight * kBatchBlocks) {
            Batch batches[kBatchesInFlight];
            unrolled<kBatchesInFlight>([&](auto i) { load(batches[i], first + i * kBatchBlocks, count, locate); });
            unrolled<kBatchesInFlight>([&](auto i) {
                if (batches[i].left > 0) {
                    quantize(batches[i]);
                }
            });
        }
        ptx::fence_proxy_async();
        ptx::sync_at_barrier<kThreads>(1);
    }

private:
    static constexpr bool kGates = config.prologue == PrologueKind::kGate;
    static constexpr bool kFoldsScales = config.has_slots() && !config.has_column_scale();
    static constexpr DType kType = config.prologue == PrologueKind::kQuantizeFP16 ? DType::kFP16 : DType::kBF16;
    static constexpr int kThreads = 128;
    static constexpr int kValues = kPrologueLaneElements;
    static constexpr int kLanes = kScaleBlock / kValues;  // that share a block
    static constexpr int kBlocksAtOnce = kThreads / kLanes;
    // These are as large as the registers allow. Each block of a batch is another copy of the code, too.
    static constexpr int kBatch = kGates ? 2 : (config.has_slots() ? 4 : kLanes);
    static constexpr int kBatchesInFlight = config.has_slots() || kGates ? 1 : 2;
    static constexpr int kBatchBlocks = kBatch * kBlocksAtOnce;
    static_assert(config.tiling.swap_ab() && config.tiling.warpgroups == 1);

    // A lane's part of a block, as it is stored.
    struct Run {
        u32 words[kValues / 2] = {};

        DEVICE_INLINE void load(const u8* from) {
#pragma unroll
            for (int i = 0; i < kValues / 2; i += 4) {
                const uint4 vector = ptx::load_global_128(from + 4 * i);
                words[i] = vector.x;
                words[i + 1] = vector.y;
                words[i + 2] = vector.z;
                words[i + 3] = vector.w;
            }
        }

        DEVICE_INLINE static float half_of(u32 word, int half) {
            if constexpr (kType == DType::kBF16) {
                return __uint_as_float(half == 0 ? word << 16 : word & 0xffff0000);
            }
            return ptx::to_float(word >> 16 * half, kType);
        }

        DEVICE_INLINE float operator[](int i) const {
            return half_of(words[i / 2], i % 2);
        }

        [[nodiscard]] DEVICE_INLINE float magnitude() const {
            u32 pair = 0;
#pragma unroll
            for (const u32 word : words) {
                pair = ptx::max_or_nan_of_words<kType>(pair, word & 0x7fff7fff);
            }
            return ptx::max_or_nan(half_of(pair, 0), half_of(pair, 1));
        }
    };

    // Past the end of K the values are zeros. Of a block's lanes, lane i works out the scale of the batch's block i.
    struct Batch {
        int left;  // the CTA's blocks from this batch on
        Run values[kBatch];
        Run ups[kBatch];
        float weights[kBatch] = {};
        int code_offsets[kBatch] = {};
        int scale_offset = 0;
        float b_scale = 1;
    };

    DEVICE_INLINE static int own_block() {
        return static_cast<int>(threadIdx.x / kLanes);
    }
    DEVICE_INLINE static int lane_in_block() {
        return lane_index() % kLanes;
    }

    // Calls visit(i) for those of a batch's blocks that any thread has.
    DEVICE_INLINE static void for_each_block(const Batch& batch, const auto& visit) {
        unrolled<kBatch>([&](auto i) {
            if (i * kBlocksAtOnce < batch.left) {
                visit(i);
            }
        });
    }

    DEVICE_INLINE void load(Batch& batch, int first, int count, const auto& locate) const {
        const auto place_of = [&](int i) {
            return locate(smaller(first + i * kBlocksAtOnce + own_block(), count - 1));
        };
        batch.left = count - first;
        if (batch.left <= 0) {
            return;
        }
        for_each_block(batch, [&](auto i) {
            const RowBlock place = place_of(i);
            const int column = place.source_block * kScaleBlock + lane_in_block() * kValues;
            const u8* from = place.source + i64{column} * bytes_of(kType);
            if (column < prologue_.k) {
                batch.values[i].load(from);
                if constexpr (kGates) {
                    batch.ups[i].load(from + prologue_.to_up);
                }
            }
            batch.weights[i] = place.weight;
            batch.code_offsets[i] = prologue_.resident.code_offset(place.row, place.block * kLanes + lane_in_block());
        });
        const RowBlock place = place_of(lane_in_block() % kBatch);
        batch.scale_offset = prologue_.resident.scale_offset(config.tiling, place.block) +
                             4 * right_scale_slot_of(config.tiling, place.row);
        if constexpr (kFoldsScales) {
            batch.b_scale = __uint_as_float(ptx::load_global_32(place.b_scale));
        }
    }

    DEVICE_INLINE void quantize(const Batch& batch) const {
        float gated[kBatch][kValues] = {};
        if constexpr (kGates) {
            with_gate_function(prologue_.gate, [&](const auto& apply) {
                for_each_block(batch, [&](auto i) {
#pragma unroll
                    for (int j = 0; j < kValues; ++j) {
                        gated[i][j] = apply(batch.values[i][j], batch.ups[i][j]) * batch.weights[i];
                    }
                });
            });
        }
        float own_magnitude = 0;
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
            const float magnitude = kGates ? ptx::block_magnitude<kLanes>(gated[i])
                                           : ptx::max_across_lanes<kLanes>(batch.values[i].magnitude());
            own_magnitude = i == lane_in_block() ? magnitude : own_magnitude;
        }
        const float scale = block_scale(own_magnitude, prologue_.ue8m0);
        const float own_factor = 1 / scale;
        const auto exists = [&](int i) { return i * kBlocksAtOnce + own_block() < batch.left; };
        if (lane_in_block() < kBatch && exists(lane_in_block())) {
            ptx::store_shared(resident_codes(params_) + batch.scale_offset, scale * batch.b_scale);
        }
        float factors[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
            factors[i] = __shfl_sync(kAllLanes, own_factor, i, kLanes);
        }
        for_each_block(batch, [&](auto i) {
            const auto scaled = [&](int j) { return (kGates ? gated[i][j] : batch.values[i][j]) * factors[i]; };
            u32 codes[kValues / 4];
#pragma unroll
            for (int j = 0; j < kValues; j += 4) {
                codes[j / 4] = ptx::pack_e4m3(scaled(j), scaled(j + 1), scaled(j + 2), scaled(j + 3));
            }
            if (exists(i)) {
                ptx::store_shared_words(resident_codes(params_) + batch.code_offsets[i], codes);
            }
        });
    }

    const GemmParams& params_;
    const PrologueParams& prologue_;
};

// The prologue of a dense GEMM, whose tiles all have the same rows and the same range of K.
template <const GemmConfig& config>
DEVICE_INLINE void quantize_rows_of(const GemmParams& params, const Tile& tile) {
    const PrologueParams& prologue = params.prologue;
    const int rows = params.schedule.m;
    const int first_block = tile.first_block;
    Prologue<config>(params).run(uniform(tile.blocks) * rows, [&](int index) {
        const int block = prologue.divisor.divide(index);
        const int row = index - block * rows;
        return RowBlock{prologue.source + row * prologue.row_stride, first_block + block, row, block};
    });
}

// Pairs each stage of b with the next block of the resident a.
template <const GemmConfig& config>
class ResidentStageReader : public StageReader<config> {
public:
    struct Stage : StageReader<config>::Stage {
        u32 a_handle;
        u32 scales;

        [[nodiscard]] DEVICE_INLINE u32 a_scales() const { return scales; }
    };

    DEVICE_INLINE explicit ResidentStageReader(const GemmParams& params)
        : StageReader<config>(params), params_(params) {
        rewind();
    }

    // Goes back to the first block of a.
    DEVICE_INLINE void rewind() {
        a_handle_ = ptx::tile_handle(resident_codes(params_));
        scales_ = resident_codes(params_) + resident().scale_offset(config.tiling, 0);
    }

    DEVICE_INLINE Stage acquire() {
        const Stage stage{StageReader<config>::acquire(), a_handle_, scales_};
        a_handle_ += resident().code_offset(0, kBlockBytes / 16) / 16;
        scales_ += 4 * config.tiling.width;
        return stage;
    }

    [[nodiscard]] DEVICE_INLINE u64 a_descriptor(const Stage& stage, int step) const {
        const int to_next_chunk = resident().code_offset(0, 1) / 16;
        return ptx::unswizzled_descriptor(stage.a_handle + 2 * step * to_next_chunk, to_next_chunk);
    }

private:
    [[nodiscard]] DEVICE_INLINE const ResidentA& resident() const { return params_.prologue.resident; }

    const GemmParams& params_;
    u32 a_handle_;
    u32 scales_;
};

}  // namespace gemmsmith::sm90
