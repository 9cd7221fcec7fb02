#pragma once

#include "kernels/generic/scales/bytes.cuh"
#include "kernels/generic/scales/prepacked_params.h"

namespace gemmsmith::generic {

// Moves the signs of a prepacked word back beside their magnitudes.
DEVICE_INLINE u32 plain_codes_of(u32 word) {
    u32 codes = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
        codes |= prepacked::code_in(word, i / 4 * 16 + i % 4) << 4 * i;
    }
    return codes;
}

// Adds a base to each byte of a word, modulo 256.
DEVICE_INLINE u32 add_to_bytes(u32 word, u32 base) {
    constexpr u32 kTopBits = 0x80808080;
    const u32 bases = base * 0x01010101;
    return ((word & ~kTopBits) + (bases & ~kTopBits)) ^ ((word ^ bases) & kTopBits);
}

DEVICE_INLINE void unpack_weight(const StepParams<WeightUnpacking>& params) {
    using namespace prepacked;
    const WeightUnpacking& step = params.step;
    ptx::pdl_wait_then_trigger(params.pdl_trigger);
    grid_stride_loop(step.runs(), [&](i64 index) {
        const int run = static_cast<int>(index / 8 % step.runs_in_row());
        const i64 all_slabs = index / 8 / step.runs_in_row();
        const int slab = static_cast<int>(all_slabs % (step.rows / kSlabRows));
        const int group = static_cast<int>(all_slabs / (step.rows / kSlabRows));
        const int first_row = slab * kSlabRows + static_cast<int>(index % 8);
        const u8* from = step.codes.at(group, slab, 0) + word_offset(first_row, run * kMultipleOfK);
        u32 words[4][4];  // by lane, then by step and row
#pragma unroll
        for (int lane = 0; lane < 4; ++lane) {
            const uint4 loaded = ptx::load_global_128(from + 16 * lane);
            words[lane][0] = plain_codes_of(loaded.x);
            words[lane][1] = plain_codes_of(loaded.y);
            words[lane][2] = plain_codes_of(loaded.z);
            words[lane][3] = plain_codes_of(loaded.w);
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const int row = first_row + i % 2 * 8;
            ptx::store_global_128(step.plain_codes.at(group, row, 0) + 32 * i64{run} + i / 2 * 16,
                                  {ptx::permute_bytes(words[0][i], words[1][i], 0x5410),
                                   ptx::permute_bytes(words[2][i], words[3][i], 0x5410),
                                   ptx::permute_bytes(words[0][i], words[1][i], 0x7632),
                                   ptx::permute_bytes(words[2][i], words[3][i], 0x7632)});
            if (i < 2 && run % 2 == 0) {
                const u8* header = step.scales.at(group, slab, record_offset(row));
                const u32 differences = ptx::load_global_32(header + i64{1 + run / 2} * kRecordBytes);
                *reinterpret_cast<u32*>(step.scale_words.at(group, row, run / 2)) =
                    add_to_bytes(differences, ptx::load_global_8(header));
            }
        }
    });
}

}  // namespace gemmsmith::generic
