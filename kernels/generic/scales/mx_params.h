// What the kernels that prepare FP4 values and plain UE8M0 bytes for a product are given. The CPU backend takes the
// same descriptions.
#pragma once

#include "kernels/generic/scales/params.h"

namespace gemmsmith {

// Lines of bytes, for each group. Strides count bytes.
struct ByteLines {
    const unsigned char* data = nullptr;
    i64 group_stride = 0;
    i64 line_stride = 0;
    i64 step = 1;  // between the bytes of a line
    int groups = 0;
    int lines = 0;
    int length = 0;

    [[nodiscard]] constexpr const unsigned char* at(int group, int line, int index) const {
        return data + group * group_stride + line * line_stride + index * step;
    }
};

// The E4M3 codes of 0, 0.5, 1, 1.5, 2, 3, 4 and 6, from the lowest byte up.
constexpr u64 kFp4AsE4M3 = 0x4c4844403c383000;

// Turns each byte of FP4 into two of E4M3, which is exact. The source's step is 1.
struct Fp4Expansion {
    static constexpr int kChunk = 8;  // bytes of the source that a thread takes at a time

    ByteLines source;
    unsigned char* target = nullptr;  // every group's lines, one after another, each padded to whole chunks

    [[nodiscard]] constexpr int chunks_in_line() const { return ceil_div(source.length, kChunk); }
    [[nodiscard]] constexpr i64 chunks() const { return i64{source.groups} * source.lines * chunks_in_line(); }
    [[nodiscard]] constexpr i64 pitch() const { return i64{2} * kChunk * chunks_in_line(); }
};

// Turns UE8M0 bytes, a line for each row, into packed words whose unused bytes are 0, or into floats.
struct ByteScaleCopy {
    static constexpr int kWordsInRun = 8;  // that a thread takes at a time: a sector of the source

    ByteLines source;
    ScaleMatrix target;
    bool packs = false;
    bool clears_gaps = false;  // as in ScaleConversion
    RowEnds row_ends;

    [[nodiscard]] constexpr int runs_in_line() const { return ceil_div(source.length, kWordsInRun * kScalesPerWord); }
    [[nodiscard]] constexpr i64 runs() const { return i64{source.groups} * runs_in_line() * source.lines; }
};

// In each, `pdl_trigger` is as in GemmParams.
struct Fp4ExpansionParams {
    Fp4Expansion expansion;
    bool pdl_trigger;
};

struct ByteScaleParams {
    ByteScaleCopy copy;
    bool pdl_trigger;
};

}  // namespace gemmsmith
