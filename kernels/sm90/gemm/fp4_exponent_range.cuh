// Folds the scales of FP4 into its values, for one thread of fp4_folding_loop.cuh. A thread holds one *chunk* of each
// of its rows: 32 values with one scale. The four lanes of a quad hold a row's whole block of K.
//
// E4M3 holds FP4 exactly over a range of twelve exponents. Each row has its own range, which moves only when a scale
// falls outside it. If no range holds all four scales of a row, the block takes several *passes*, each with zeros in
// place of the other passes' chunks. Which chunks share a pass depends on that row's block alone, and so do its bits.
#pragma once

#include "kernels/ptx/fp4.cuh"

namespace gemmsmith::sm90 {

struct Fp4Chunk {
    uint4 codes;
    u32 key;  // the scale's bits, rotated so that the exponent is lowest. All keys of one range share the rest

    [[nodiscard]] DEVICE_INLINE bool has_values() const {
        return ((codes.x | codes.y | codes.z | codes.w) & 0x77777777) != 0;
    }
};

DEVICE_INLINE u32 key_of_float(u32 bits) {
    return __funnelshift_r(bits, bits, 23);
}

DEVICE_INLINE float float_of_key(u32 key) {
    return __uint_as_float(__funnelshift_l(key, key, 23));
}

// What a pass does with a chunk: the table's values, times the factor, are its weights.
struct Fp4Folding {
    ptx::Fp4Table table;
    float factor;
};

template <bool kPacked>
class ExponentRange {
public:
    [[nodiscard]] DEVICE_INLINE bool holds(u32 key) const { return key - lowest_ <= kMostShift; }

    [[nodiscard]] DEVICE_INLINE Fp4Folding fold(u32 key) const {
        return {ptx::Fp4Table(key - lowest_), float_of_key(lowest_ + kUnitShift)};
    }

    // Moves the range to the highest scale of the quad's chunks that still wait, and folds those that then fit. The
    // whole warp must call it.
    DEVICE_INLINE Fp4Folding fold_next(const Fp4Chunk& chunk, bool& waits) {
        waits = waits && (chunk.has_values() || chunk.key % 256 == kNan);
        const u32 high = quad_max(waits ? chunk.key : 0);
        const int exponent = static_cast<int>(high % 256);
        const bool stands_alone = exponent < kLeastExponent || exponent == kNan;
        const u32 reach = stands_alone ? 0 : smaller(kMostShift, exponent - kLeastExponent);
        const bool served = waits && high - chunk.key <= reach;
        const int spread = static_cast<int>(quad_max(served ? high - chunk.key + 1 : 0)) - 1;
        waits = waits && !served;

        if (!stands_alone && spread >= 0) {
            const int centred = exponent + (kMostShift - spread) / 2 - kMostShift;
            lowest_ = high - exponent + smaller(larger(centred, kLeastExponent), kNan - 1 - kMostShift);
        }
        Fp4Folding folding = fold(chunk.key);
        if (stands_alone && spread >= 0) {
            folding = {ptx::Fp4Table(kUnitShift), float_of_key(kPacked ? ~0U : high)};
        }
        if (!served) {
            folding.table = {};
        }
        return folding;
    }

private:
    static constexpr int kUnitShift = ptx::Fp4Table::kUnitShift;
    static constexpr int kMostShift = ptx::Fp4Table::kMostShift;
    static constexpr int kLeastExponent = kPacked ? 0 : 1;  // in a float, exponent 0 means zero or subnormal
    static constexpr int kNan = 0xff;

    DEVICE_INLINE static u32 quad_max(u32 value) {
        value = max(value, __shfl_xor_sync(kAllLanes, value, 1));
        return max(value, __shfl_xor_sync(kAllLanes, value, 2));
    }

    u32 lowest_ = 127 - kMostShift;  // at first for scales up to 1, as those of weights are
};

}  // namespace gemmsmith::sm90
