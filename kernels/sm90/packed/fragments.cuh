// Expands prepacked FP4 into the E4M3 fragments of wgmma's register operand: ten instructions for eight weights.
#pragma once

#include "kernels/common/prepacked.h"
#include "kernels/ptx/convert.cuh"

namespace gemmsmith::sm90::packed {

// The shift at which the E4M3 values are those of the codes. At 0, the least of them is E4M3's least normal number.
constexpr u32 kUnitShift = 5;

// What a folded row's sum is to be multiplied by.
DEVICE_INLINE float factor_of_base(u32 base) {
    return __uint_as_float((base + kUnitShift) << 23);
}

// Expands a word of codes, times 2^(shift - kUnitShift). The eight magnitudes are a table in two registers, which
// `prmt` indexes with the codes. Zeros come out as zeros with any shift.
DEVICE_INLINE void expand(u32 codes, u32 shift, u32& first, u32& second) {
    constexpr u32 kSigns = 0x80808080;
    const u32 low = 0x14100800 + shift * 0x08080800;
    const u32 high = 0x24201C18 + shift * 0x08080808;
    const u32 magnitudes = codes & 0x77777777;
    u32 upper = 0;  // a shift would compete with prmt for the integer unit. This dot product runs on the multipliers
    asm("dp2a.lo.u32.u32 %0, %1, %2, %3;" : "=r"(upper) : "r"(magnitudes), "r"(0x0100U), "r"(0U));
    first = ptx::permute_bytes(low, high, magnitudes) | (codes & kSigns);
    second = ptx::permute_bytes(low, high, upper) | (codes * 16 & kSigns);
}

DEVICE_INLINE uint2 load_word_pair(u32 from) {
    float words[2];
    ptx::load_shared<2>(words, from);
    return {__float_as_uint(words[0]), __float_as_uint(words[1])};
}

// A thread's share of a slab, for one block of K: 32 weights of each of two rows.
struct SlabBlock {
    uint4 codes[2];
    uint2 shifts;

    // The addresses are the thread's own.
    DEVICE_INLINE void read(u32 from_codes, u32 from_record) {
        shifts = load_word_pair(from_record);
        codes[0] = ptx::load_shared_128(from_codes);
        codes[1] = ptx::load_shared_128(from_codes + prepacked::kBlockBytes / 2);
    }

    template <int kStep>
    DEVICE_INLINE void expand_step(u32 (&fragment)[4]) const {
        const uint4& words = codes[kStep / 2];
        expand(kStep % 2 == 0 ? words.x : words.z, byte_of<kStep>(shifts.x), fragment[0], fragment[2]);
        expand(kStep % 2 == 0 ? words.y : words.w, byte_of<kStep>(shifts.y), fragment[1], fragment[3]);
    }

private:
    template <int kPlace>
    DEVICE_INLINE static u32 byte_of(u32 word) {
        u32 byte = 0;
        asm("dp4a.u32.u32 %0, %1, %2, %3;" : "=r"(byte) : "r"(word), "r"(1U << 8 * kPlace), "r"(0U));
        return byte;
    }
};

}  // namespace gemmsmith::sm90::packed
