// The kernel that copies an operand of any strides and alignment into aligned rows along K.
#pragma once

#include "kernels/common/arithmetic.h"
#include "kernels/common/integers.h"

namespace gemmsmith {

struct RepackConfig {
    int element_bytes = 1;
    bool transposes = false;  // the source is read along its rows, since that is its contiguous dimension

    constexpr bool operator==(const RepackConfig&) const = default;

    static constexpr int kThreads = 256;

    // A line is what the source is read along. A block takes 128 bytes of each of this many lines at a time.
    [[nodiscard]] constexpr int tile_lines() const { return transposes ? 128 / element_bytes : 128; }
    [[nodiscard]] constexpr i64 tiles(int lines, int length) const {
        return ceil_div<i64>(lines, tile_lines()) * ceil_div(length, 128 / element_bytes);
    }
};

// Strides count bytes. The target's rows are padded with zeros to a multiple of 16 bytes.
struct RepackParams {
    const u8* source;
    u8* target;
    i64 line_stride;
    i64 element_stride;
    i64 target_row_stride;
    int lines;
    int length;  // of a line, in elements
};

}  // namespace gemmsmith
