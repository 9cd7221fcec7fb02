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

// A thread quantises its blocks one after another, at about 0.4 us each on an H200. Taking eight through each step
// together halves that, but the longer code then costs one row 0.4 to 0.8 us, and one row is the usual case.
template <const GemmConfig& config>
class Prologue {
public:
    DEVICE_INLINE explicit Prologue(const GemmParams& params) : params_(params), prologue_(params.prologue) {}

    // Quantises the blocks locate(0) to locate(count - 1). The whole consumer warpgroup calls it.
    DEVICE_INLINE void run(int count, const auto& locate) const {
#pragma unroll 1
        for (int first = 0; first < count; first += kBatch * kBlocksAtOnce) {
            const int own = first + static_cast<int>(threadIdx.x / kLanes);
            Loaded loaded[kBatch];
            unrolled<kBatch>([&](auto i) {
                const int index = own + i * kBlocksAtOnce;
                loaded[i] = load(locate(smaller(index, count - 1)), index < count);
            });
            unrolled<kBatch>([&](auto i) {
                if (first + i * kBlocksAtOnce < count) {
                    quantize(loaded[i], own + i * kBlocksAtOnce < count);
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
    // The blocks whose loads a thread has in flight. Each is another copy of the code, which is long with a gate.
    static constexpr int kBatch = kGates ? 2 : (config.has_slots() ? 4 : 8);
    static_assert(config.tiling.swap_ab() && config.tiling.warpgroups == 1);

    struct Run {
        uint4 vectors[2] = {};

        DEVICE_INLINE void load(const u8* from) {
            vectors[0] = ptx::load_global_128(from);
            vectors[1] = ptx::load_global_128(from + 16);
        }

        DEVICE_INLINE float operator[](int i) const {
            const uint4& vector = vectors[i / 8];
            const u32 words[4] = {vector.x, vector.y, vector.z, vector.w};
            const u32 word = words[i / 2 % 4];
            if constexpr (kType == DType::kBF16) {
                return __uint_as_float(i % 2 == 0 ? word << 16 : word & 0xffff0000);
            }
            return ptx::to_float(word >> i % 2 * 16, kType);
        }
    };

    // Past the end of K, the values are zeros.
    struct Loaded {
        Run values;
        Run ups;
        int row;
        int block;
        float weight;
        float b_scale;
    };

    [[nodiscard]] DEVICE_INLINE Loaded load(const RowBlock& place, bool exists) const {
        const int column = place.source_block * kScaleBlock + lane_index() % kLanes * kValues;
        const u8* from = place.source + i64{column} * bytes_of(kType);
        Loaded loaded{.row = place.row, .block = place.block, .weight = place.weight, .b_scale = 1};
        if (exists && column < prologue_.k) {
            loaded.values.load(from);
            if constexpr (kGates) {
                loaded.ups.load(from + prologue_.to_up);
            }
        }
        if constexpr (kFoldsScales) {
            loaded.b_scale = __uint_as_float(ptx::load_global_32(place.b_scale));
        }
        return loaded;
    }

    DEVICE_INLINE void quantize(const Loaded& loaded, bool exists) const {
        float values[kValues];
        if constexpr (kGates) {
            with_gate_function(prologue_.gate, [&](const auto& apply) {
#pragma unroll
                for (int i = 0; i < kValues; ++i) {
                    values[i] = apply(loaded.values[i], loaded.ups[i]);
                }
            });
        }
#pragma unroll
        for (int i = 0; i < kValues; ++i) {
            values[i] = kGates ? values[i] * loaded.weight : loaded.values[i];
        }
        u32 codes[kValues / 4];
        const float scale = ptx::quantize_block<kLanes>(values, codes, prologue_.ue8m0);
        if (exists) {
            const ResidentA& a = prologue_.resident;
            const int chunk = loaded.block * kLanes + lane_index() % kLanes;
            ptx::store_shared_words(resident_codes(params_) + a.code_offset(loaded.row, chunk), codes);
            if (lane_index() % kLanes == 0) {
                const int slot = right_scale_slot_of(config.tiling, loaded.row);
                ptx::store_shared(resident_codes(params_) + a.scale_offset(config.tiling, loaded.block) + 4 * slot,
                                  scale * loaded.b_scale);
            }
        }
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
