// What the quantisers share: a thread's run of elements, and the position of a CTA's tile.
#pragma once

#include "kernels/generic/load_strided.cuh"
#include "kernels/generic/quantize/params.h"
#include "kernels/ptx/control.cuh"
#include "kernels/ptx/quantize.cuh"

namespace gemmsmith::generic {

// kQuantizeRun adjacent elements, in their storage format.
template <DType kType>
struct Run {
    static constexpr int kPerWord = 4 / bytes_of(kType);
    static constexpr int kWords = kQuantizeRun / kPerWord;
    u32 words[kWords] = {};

    // Elements from `count` on stay zero.
    template <bool kVectors>
    DEVICE_INLINE void load(const u8* from, i64 stride, int count) {
        if constexpr (kVectors) {
            if (count > 0) {
#pragma unroll
                for (int i = 0; i < kWords; i += 4) {
                    const uint4 vector = ptx::load_global_128(from + 4 * i);
                    words[i] = vector.x;
                    words[i + 1] = vector.y;
                    words[i + 2] = vector.z;
                    words[i + 3] = vector.w;
                }
            }
        } else {
            load_strided<bytes_of(kType), kWords>(words, from, stride, count);
        }
    }

    DEVICE_INLINE static float element_of(u32 word, int place) {
        if constexpr (kType == DType::kBF16) {
            return __uint_as_float(place == 0 ? word << 16 : word & 0xffff0000);
        }
        return ptx::to_float(word >> 16 * place, kType);
    }

    DEVICE_INLINE float operator[](int i) const {
        return element_of(words[i / kPerWord], i % kPerWord);
    }

    [[nodiscard]] DEVICE_INLINE Run magnitudes() const {
        Run result;
#pragma unroll
        for (int i = 0; i < kWords; ++i) {
            result.words[i] = words[i] & (kPerWord == 2 ? 0x7fff7fff : 0x7fffffff);
        }
        return result;
    }

    DEVICE_INLINE void raise_to(const Run& other) {
#pragma unroll
        for (int i = 0; i < kWords; ++i) {
            words[i] = ptx::max_or_nan_of_words<kType>(words[i], other.words[i]);
        }
    }

    [[nodiscard]] DEVICE_INLINE float largest() const {
        u32 word = words[0];
#pragma unroll
        for (int i = 1; i < kWords; ++i) {
            word = ptx::max_or_nan_of_words<kType>(word, words[i]);
        }
        return ptx::max_or_nan(element_of(word, 0), element_of(word, kPerWord - 1));
    }
};

// The codes of value(0) to value(kQuantizeRun - 1).
template <typename Value>
DEVICE_INLINE uint2 encode_run(const Value& value) {
    return {ptx::pack_e4m3(value(0), value(1), value(2), value(3)),
            ptx::pack_e4m3(value(4), value(5), value(6), value(7))};
}

// Stores the first `count` codes, if there are any.
template <bool kVectors>
DEVICE_INLINE void store_codes(u8* to, uint2 codes, int count) {
    if (kVectors ? count > 0 : count >= kQuantizeRun && reinterpret_cast<u64>(to) % sizeof(uint2) == 0) {
        ptx::store_global_64(to, codes);
    } else if constexpr (!kVectors) {
        u64 bytes = u64{codes.y} << 32 | codes.x;
#pragma unroll 1
        for (int i = 0; i < smaller(count, kQuantizeRun); ++i) {
            to[i] = static_cast<u8>(bytes);
            bytes >>= 8;
        }
    }
}

struct TilePlace {
    int matrix;
    int down;
    int across;
};

DEVICE_INLINE TilePlace place_of_tile(const QuantizeParams& params, u32 index) {
    const u32 tile_row = index / params.tiles_across;
    return {.matrix = static_cast<int>(tile_row / params.tiles_down),
            .down = static_cast<int>(tile_row % params.tiles_down),
            .across = static_cast<int>(index % params.tiles_across)};
}

}  // namespace gemmsmith::generic
