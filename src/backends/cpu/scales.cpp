// Converts scales between layouts.
#include <cstring>

#include "backends/cpu/one_lane.h"
#include "backends/cpu/operations.h"
#include "core/settings.h"

namespace gemmsmith::cpu {
namespace {

// The bits of a source scale as a float. The memory may hold floats, so it is not accessed as integers.
u32 read(const ScaleConversion& step, int group, int row, int column) {
    const u8* from = step.copy.source.at(group, row, column);
    if (step.from_bytes) {
        return unpacked_scale(*from, 0);
    }
    u32 bits = 0;
    std::memcpy(&bits, from, sizeof(bits));
    return bits;
}

// Each column of the target takes one column of the source or, when packing, the blocks of K that its word holds.
void convert(const ScaleConversion& step, const BlockGroups& groups) {
    const ScaleCopy& copy = step.copy;
    for (int group = 0; group < copy.groups; ++group) {
        WordFinder<OneLane> finder(groups, copy.source_columns);
        for (int column = 0; column < copy.target_columns; ++column) {
            const Span blocks = step.packs ? finder.blocks_in(column) : Span{column, 1};
            for (int row = 0; row < copy.rows; ++row) {
                const bool cleared = step.packs && step.clears_gaps && !step.row_ends.holds<OneLane>(row, copy.rows);
                u32 bits = 0;
                for (int place = 0; place < blocks.length && !cleared; ++place) {
                    const u32 scale = read(step, group, row, blocks.first + place);
                    bits |= step.packs ? packed_scale(scale, place) : scale;
                }
                std::memcpy(copy.target.at(group, row, column), &bits, sizeof(bits));
            }
        }
    }
    ++counters.cpu_calls;
}

}  // namespace

void run(const ScaleConversion& step) {
    convert(step, {});
}

void run(const GroupPacking& step) {
    convert({.copy = step.copy, .packs = true}, step.groups);
}

}  // namespace gemmsmith::cpu
