// All that the backward pass does between its two GEMMs with weights, in one pass over memory.
//
// A thread copies its fragments of gate, up and dh to shared memory, since registers cannot hold all three. Row by row,
// as they arrive, it turns them into those of the two gradients and of the weighted h. It then takes one after another
// into registers to quantise it, and the memory that is left empty serves for the transposition.
#pragma once

#include "kernels/generic/moe_training/fragment.cuh"
#include "kernels/ptx/staging.cuh"

namespace gemmsmith::generic::moe {

extern __shared__ __align__(16) u8 staged_tiles[];

// The threads' fragments of one tile. No thread touches another's.
struct StagedTile {
    uint4 runs[kQuantizeRun][kSlotTileThreads];

    DEVICE_INLINE static StagedTile& at(int index) { return reinterpret_cast<StagedTile*>(staged_tiles)[index]; }

    [[nodiscard]] DEVICE_INLINE u32 address(int row) const { return shared_address(&runs[row][threadIdx.x]); }
    DEVICE_INLINE void put(int row, const Bf16Run& run) { ptx::store_shared_words(address(row), run.words); }
    [[nodiscard]] DEVICE_INLINE Bf16Run get(int row) const {
        const uint4 vector = ptx::load_shared_128(address(row));
        return {{vector.x, vector.y, vector.z, vector.w}};
    }

    template <bool kVectors>
    DEVICE_INLINE void copy(const SlotTile<kVectors>& tile, const MatrixView& source, int first_column, int row) {
        const int column = first_column + tile.first_column();
        if (kVectors && tile.count_in(row) > 0) {
            ptx::copy_vector_async(address(row), source.at(tile.first_row() + row, 0) + 2 * i64{column});
        } else {
            Bf16Run run;
            tile.load(run, source, tile.first_row() + row, column, row);
            put(row, run);
        }
    }

    // Calls write(the fragment, a scratch in this same memory).
    template <typename Write>
    DEVICE_INLINE void take(const Write& write) {
        static_assert(sizeof(TransposeScratch) <= sizeof(StagedTile));
        Fragment fragment;
#pragma unroll
        for (int row = 0; row < kQuantizeRun; ++row) {
            fragment[row] = get(row);
        }
        write(fragment, *reinterpret_cast<TransposeScratch*>(this));
    }
};

static_assert(3 * sizeof(StagedTile) == SwigluBackward::kSharedBytes);

// Returns the sum of dh * h.
template <bool kClamps>
DEVICE_INLINE float differentiate(Bf16Run& gate, Bf16Run& up, Bf16Run& dh, float weight, float clamp) {
    float sum = 0;
#pragma unroll
    for (int word = 0; word < Bf16Run::kWords; ++word) {
        const auto terms_at = [&](int column) {
            const SwigluTerms terms = swiglu_terms<kClamps>(gate[column], up[column], dh[column] * weight, clamp);
            sum = fmaf(dh[column], terms.h, sum);
            return terms;
        };
        const SwigluTerms low = terms_at(2 * word);
        const SwigluTerms high = terms_at(2 * word + 1);
        gate.words[word] = ptx::pack_pair<DType::kBF16>(low.gate_gradient, high.gate_gradient);
        up.words[word] = ptx::pack_pair<DType::kBF16>(low.up_gradient, high.up_gradient);
        dh.words[word] = ptx::pack_pair<DType::kBF16>(low.h * weight, high.h * weight);
    }
    return sum;
}

template <bool kVectors>
DEVICE_INLINE void store_unquantized(const SlotTile<kVectors>& tile, const Fragment& fragment, const MatrixView& target,
                                     int first_column) {
    u8* to = target.at(tile.first_row(), first_column + tile.first_column());
#pragma unroll
    for (int row = 0; row < kQuantizeRun; ++row, to += target.row_stride) {
        const auto& words = fragment[row].words;
        if constexpr (kVectors) {
            if (tile.count_in(row) > 0) {
                ptx::store_global_128(to, {words[0], words[1], words[2], words[3]});
            }
        } else {
#pragma unroll
            for (int i = 0; i < kQuantizeRun; ++i) {
                ptx::store_element_if<DType::kBF16>(i < tile.count_in(row), to + 2 * i, fragment[row][i]);
            }
        }
    }
}

template <bool kVectors>
DEVICE_INLINE void swiglu_backward_tile(const SwigluBackward& step, const SlotTile<kVectors>& tile) {
    StagedTile& gates = StagedTile::at(0);
    StagedTile& ups = StagedTile::at(1);
    StagedTile& hs = StagedTile::at(2);
#pragma unroll 2
    for (int row = 0; row < kQuantizeRun; ++row) {
        gates.copy(tile, step.gate_up, 0, row);
        ups.copy(tile, step.gate_up, step.tiling.columns, row);
        hs.copy(tile, step.dh, 0, row);
        ptx::close_copy_group();
    }
    const int own_row = tile.first_row() + tile.own_row();
    const float own_weight =
        tile.has_row(tile.own_row()) ? __uint_as_float(ptx::load_global_32(step.row_weights + own_row)) : 0;

    float own_sum = 0;
#pragma unroll 1
    for (int row = 0; row < kQuantizeRun; ++row) {
        ptx::wait_for_copy_groups<kQuantizeRun - 1>();
        ptx::close_copy_group();  // an empty one, so that the same wait ends with the next row's
        Bf16Run gate = gates.get(row);
        Bf16Run up = ups.get(row);
        Bf16Run h = hs.get(row);
        const float weight = tile.from_owner(own_weight, row);
        float sum = isinf(step.clamp) ? differentiate<false>(gate, up, h, weight, 0)
                                      : differentiate<true>(gate, up, h, weight, step.clamp);
        gates.put(row, gate);
        ups.put(row, up);
        hs.put(row, h);
#pragma unroll
        for (int distance = 1; distance < kLanesPerRow; distance *= 2) {
            sum += __shfl_xor_sync(kAllLanes, sum, distance);
        }
        own_sum = row == tile.own_row() ? sum : own_sum;
    }
    if (step.weight_terms.data != nullptr && tile.writes_own_row()) {
        ptx::store_element<DType::kFP32>(step.weight_terms.at(own_row, tile.across), own_sum);
    }

#pragma unroll 1
    for (int half = 0; half < 2; ++half) {
        StagedTile::at(half).take([&](const Fragment& fragment, TransposeScratch& scratch) {
            if (step.unquantized_gradient.data != nullptr) {
                store_unquantized(tile, fragment, step.unquantized_gradient, half * step.tiling.columns);
            } else {
                tile.shifted(half * step.tiling.across()).write(fragment, step.gradient, scratch);
            }
        });
    }
    hs.take([&](const Fragment& fragment, TransposeScratch& scratch) {
        tile.write_transposed(fragment, step.weighted_h, scratch);
    });
    __syncthreads();  // the next tile's copies overwrite the scratch
}

template <bool kVectors>
DEVICE_INLINE void swiglu_backward(const StepParams<SwigluBackward>& params) {
    ptx::pdl_wait_then_trigger(params.pdl_trigger);
    constexpr u32 kStrip = 16;  // nothing is read twice, and on an H200 that is 3% faster than 2
    visit_tiles<kVectors, kStrip>(params.step.tiling,
                                  [&](const SlotTile<kVectors>& tile) { swiglu_backward_tile(params.step, tile); });
}

}  // namespace gemmsmith::generic::moe
