// Turns FP4 (E2M1) into E4M3, which holds every one of its values times 2^-5 to 2^6 exactly.
#pragma once

#include "kernels/ptx/convert.cuh"

namespace gemmsmith::ptx {

// Two lookup tables in registers, which `prmt` indexes with the FP4 codes themselves as its selectors. A selector with
// its top bit set gives an entry's sign, and every entry is below 0x80. So a negative code gets 0 from the first table,
// and a positive one gets 0 from the second once the signs are flipped. The second holds its bytes halved to keep them
// below 0x80, which loses nothing, since they are even.
class Fp4Table {
public:
    static constexpr int kUnitShift = 5;
    static constexpr int kMostShift = 11;

    // Gives zero for every code.
    Fp4Table() = default;

    // Multiplies by 2^(shift - kUnitShift). Code 0 gives `zero` whatever the shift.
    DEVICE_INLINE explicit Fp4Table(u32 shift, u32 zero = 0)
        : positive_{0x14100800 + shift * 0x08080800 + zero, 0x24201C18 + shift * 0x08080808},
          negative_{0x4A484440 + shift * 0x04040400, 0x52504E4C + shift * 0x04040404} {}

    // Gives the values unscaled. threadIdx.y is 0, but ptxas cannot know that, so it keeps both words in registers.
    DEVICE_INLINE static Fp4Table unscaled() {
        Fp4Table table(kUnitShift);
        table.positive_[0] = opaque(table.positive_[0] + threadIdx.y);
        table.negative_[0] = opaque(table.negative_[0] + threadIdx.y);
        return table;
    }

    // Converts the four codes in the low half of the word.
    [[nodiscard]] DEVICE_INLINE u32 expand(u32 codes) const { return look_up(codes, codes ^ kSigns); }

    [[nodiscard]] DEVICE_INLINE u32 expand_high(u32 codes) const {
        return look_up(high_half(codes), high_half(codes ^ kSigns));
    }

private:
    static constexpr u32 kSigns = 0x88888888;

    // A shift would compete with prmt for the integer unit. This dot product runs on the multipliers.
    DEVICE_INLINE static u32 high_half(u32 word) {
        u32 half = 0;
        asm volatile("dp2a.lo.u32.u32 %0, %1, %2, %3;" : "=r"(half) : "r"(word), "r"(0x0100U), "r"(0U));
        return half;
    }

    [[nodiscard]] DEVICE_INLINE u32 look_up(u32 codes, u32 flipped) const {
        return permute_bytes(positive_[0], positive_[1], codes) +
               2 * permute_bytes(negative_[0], negative_[1], flipped);
    }

    u32 positive_[2] = {};
    u32 negative_[2] = {};
};

}  // namespace gemmsmith::ptx
