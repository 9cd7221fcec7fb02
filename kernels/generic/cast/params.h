// The last step of a GEMM whose output is FP8 with scales, or stochastically rounded BF16. The GEMM has left its result
// in a workspace. The kernels and the CPU backend share the arithmetic here.
#pragma once

#include "kernels/common/gating.h"
#include "kernels/common/matrix_view.h"
#include "kernels/common/quantizing.h"
#include "kernels/common/schedule/grouping.h"
#include "kernels/common/ue8m0.h"
#include "kernels/generic/step_params.h"

namespace gemmsmith {

constexpr int kCastThreads = 256;
constexpr int kCastRun = 8;                // adjacent columns that a lane takes at once
constexpr int kCastChunk = 64 * kCastRun;  // columns that a warp takes of a row at a time

// Where the result comes from and where it goes. Both have column stride 1.
struct CastRows {
    MatrixView source;  // its rows start on 16-byte boundaries, and are padded to whole kCastRun with anything
    MatrixView target;
    int matrices = 1;
    int rows = 0;
    int columns = 0;
    // As in the GEMM's Groups. With kMasked and kRowEnds, the rows that it left alone are left alone here too.
    Grouping grouping = Grouping::kNone;
    int groups = 0;
    int alignment = 1;
    const int* layout = nullptr;

    // Of all the matrices. The host keeps it within 31 bits.
    [[nodiscard]] constexpr i64 chunks() const { return i64{matrices} * rows * ceil_div(columns, kCastChunk); }

    template <typename Lanes>
    [[nodiscard]] constexpr int written_rows(int matrix) const {
        if (grouping == Grouping::kMasked) {
            return clamp_to(Lanes::load(layout[matrix]), rows);
        }
        return grouping == Grouping::kRowEnds ? aligned_end(Lanes::load(layout[groups - 1]), alignment, rows) : rows;
    }
};

enum class CastScales : u8 {
    kFloats,
    kWords,       // packed UE8M0. Scales of 1 fill a row's last word
    kTiledWords,  // the same for one matrix, with a group for each kShuffledRows rows, which are shuffled within it
};

// From BF16 to E4M3, by the rule of kernels/common/quantizing.h.
struct Fp8Cast {
    CastRows place;
    MatrixView scales;
    CastScales form = CastScales::kFloats;
    int block = kScaleBlock;
    float clamp = 0;               // on both sides; infinite for none
    float least_magnitude = 0;     // a block's scale is at least that for this magnitude
    int* clamped_count = nullptr;  // if there is one, the number of values beyond the clamp is added to it

    [[nodiscard]] float clamped(float value) const { return at_least(at_most(value, clamp), -clamp); }

    [[nodiscard]] float scale_for(float magnitude) const {
        return block_scale(at_least(magnitude, least_magnitude), form != CastScales::kFloats);
    }

    // `column` is the block's first.
    void store_scale(int matrix, int row, int column, float scale) const {
        const int index = block == kScaleBlock ? column / kScaleBlock : column / kMxScaleBlock;
        if (form == CastScales::kFloats) {
            *reinterpret_cast<float*>(scales.at(matrix, row, index)) = scale;
            return;
        }
        u8* word = form == CastScales::kWords
                       ? scales.at(matrix, row, index / kScalesPerWord)
                       : scales.at(row / kShuffledRows, shuffled_row(row) % kShuffledRows, index / kScalesPerWord);
        word[index % kScalesPerWord] = static_cast<u8>(bits_of_float(scale) >> 23);
        for (int spare = 1; spare < kScalesPerWord; ++spare) {
            if (spare > index % kScalesPerWord && column + block >= place.columns) {
                word[spare] = static_cast<u8>(bits_of_float(1) >> 23);
            }
        }
    }
};

// From FP32 to BF16. Each value gets 16 random bits added below those that are kept, and is then truncated. The bits
// are a hash of four neighbouring values and their column, so there is no seed and a call repeats exactly.
struct StochasticRounding {
    static constexpr int kValues = 4;

    CastRows place;

    // The finaliser of MurmurHash3, in which each bit of the input changes each bit of the result half of the time.
    static constexpr u32 mixed(u32 bits) {
        bits = (bits ^ bits >> 16) * 0x85ebca6bU;
        bits = (bits ^ bits >> 13) * 0xc2b2ae35U;
        return bits ^ bits >> 16;
    }

    // Replaces the bits of kValues floats, from `column` on, by those of BF16. Values past the row's end must be 0.
    static constexpr void round(u32* values, int column) {
        constexpr u32 kInfinity = 0x7f800000;
        u32 hash = mixed(static_cast<u32>(column) + 1);
        for (int i = 0; i < kValues; ++i) {
            hash = mixed(hash + values[i]);
        }
        for (int i = 0; i < kValues; ++i) {
            const u32 noise = (i < 2 ? hash : mixed(~hash)) >> 16 * (i % 2) & 0xffff;
            const bool is_nan = (values[i] & 0x7fffffff) > kInfinity;
            values[i] = is_nan ? 0x7fff : (values[i] + noise) >> 16;
        }
    }
};

}  // namespace gemmsmith
