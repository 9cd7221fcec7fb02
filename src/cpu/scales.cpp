#include "cpu/scales.h"

#include <cstring>

#include "cpu/one_lane.h"

namespace gemmsmith::cpu {
namespace {

// The memory may hold floats, so it is not accessed as integers.
u32 read(const ScaleMatrix& matrix, int group, int row, int column) {
    u32 bits = 0;
    std::memcpy(&bits, matrix.at(group, row, column), sizeof(bits));
    return bits;
}

void write(const ScaleMatrix& matrix, int group, int row, int column, u32 bits) {
    std::memcpy(matrix.at(group, row, column), &bits, sizeof(bits));
}

// Calls `visit(group, row, word, blocks)` for each word, with the blocks that it holds.
template <typename Visit>
void visit_words(const ScaleCopy& copy, const BlockGroups& groups, int words, int blocks, const Visit& visit) {
    for (int group = 0; group < copy.groups; ++group) {
        WordFinder<OneLane> finder(groups, blocks);
        for (int word = 0; word < words; ++word) {
            const Span held = finder.blocks_in(word);
            for (int row = 0; row < copy.rows; ++row) {
                visit(group, row, word, held);
            }
        }
    }
}

template <typename Keeps>
void pack(const ScaleCopy& copy, const BlockGroups& groups, const Keeps& keeps) {
    visit_words(copy, groups, copy.target.columns, copy.source.columns, [&](int group, int row, int word, Span blocks) {
        u32 bits = 0;
        for (int place = 0; place < blocks.length; ++place) {
            bits |= packed_scale(read(copy.source, group, row, blocks.first + place), place);
        }
        write(copy.target, group, row, word, keeps(row) ? bits : 0);
    });
}

void unpack(const ScaleCopy& copy, const BlockGroups& groups) {
    const int words = words_to_unpack(copy, groups);
    visit_words(copy, groups, words, copy.target.columns, [&](int group, int row, int word, Span blocks) {
        const u32 bits = word < copy.source.columns ? read(copy.source, group, row, word) : kWordOfNans;
        for (int place = 0; place < blocks.length; ++place) {
            write(copy.target, group, row, blocks.first + place, unpacked_scale(bits, place));
        }
    });
}

void copy_floats(const ScaleCopy& copy) {
    for (int group = 0; group < copy.groups; ++group) {
        for (int column = 0; column < copy.source.columns; ++column) {
            for (int row = 0; row < copy.rows; ++row) {
                write(copy.target, group, row, column, read(copy.source, group, row, column));
            }
        }
    }
}

}  // namespace

void move_scales(const ScaleConversion& conversion) {
    if (!conversion.packs) {
        copy_floats(conversion.copy);
        return;
    }
    pack(conversion.copy, {}, [&](int row) {
        return !conversion.clears_gaps || conversion.row_ends.holds<OneLane>(row, conversion.copy.rows);
    });
}

void move_scales(const GroupPacking& packing) {
    pack(packing.copy, packing.groups, [](int /*row*/) { return true; });
}

void move_scales(const Unpacking& unpacking) {
    unpack(unpacking.a, unpacking.groups);
    unpack(unpacking.b, unpacking.groups);
}

}  // namespace gemmsmith::cpu
