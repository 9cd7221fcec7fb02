// Parameters of the kernel that copies an operand of any strides and alignment into aligned K-major rows.
#pragma once

#include "kernels/common/arithmetic.h"
#include "kernels/common/fields.h"
#include "kernels/common/integers.h"
#include "kernels/common/schedule/k_groups.h"

namespace gemmsmith {

struct RepackConfig {
    int element_bytes = 1;
    bool transposes = false;  // the source is MN-major

    GEMMSMITH_FIELDS(element_bytes, transposes)
    constexpr bool operator==(const RepackConfig&) const = default;

    static constexpr int kThreads = 256;

    // A line runs along the source's contiguous dimension. A CTA's tile is 128 bytes of each of this many lines.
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
    int groups;
    i64 source_group_stride;
    i64 target_group_stride;
    const KGroup* k_groups;  // or null. Each group along K is copied to its own first block of the target's K
    bool packed;             // as in KOperand
    bool pdl_trigger;        // as in StepParams
    int k_block_size = kScaleBlock;
};

// The parameters for one group: of a stack of matrices here, and of groups along K below.
constexpr RepackParams repack_of_group(RepackParams params, int group) {
    params.source += group * params.source_group_stride;
    params.target += group * params.target_group_stride;
    return params;
}

constexpr RepackParams repack_of_group(const RepackConfig& config, RepackParams params, const KSpan& span) {
    params.target += i64{span.first_block} * params.k_block_size * config.element_bytes;
    if (config.transposes) {
        params.source += span.first * params.line_stride;
        params.lines = span.length;
        return params;
    }
    params.source += span.first * params.element_stride * (params.packed ? params.lines : 1);
    params.line_stride = params.packed ? span.pitch * params.element_stride : params.line_stride;
    params.length = span.length;
    return params;
}

}  // namespace gemmsmith
