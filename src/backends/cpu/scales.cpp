#include "backends/cpu/scales.h"

#include <cstring>

#include "backends/cpu/one_lane.h"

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

void move_scales(const ByteScaleCopy& copy) {
    const ByteLines& source = copy.source;
    const ScaleCopy extent{.groups = source.groups, .rows = source.lines};
    const int words = ceil_div(source.length, kScalesPerWord);
    visit_words(extent, {}, words, source.length, [&](int group, int row, int word, Span blocks) {
        u32 bits = 0;
        for (int place = 0; place < blocks.length; ++place) {
            bits |= u32{*source.at(group, row, blocks.first + place)} << 8 * place;
            if (!copy.packs) {
                write(copy.target, group, row, blocks.first + place, unpacked_scale(bits, place));
            }
        }
        if (copy.packs) {
            const bool cleared = copy.clears_gaps && !copy.row_ends.holds<OneLane>(row, source.lines);
            write(copy.target, group, row, word, cleared ? 0 : bits);
        }
    });
}

void expand(const Fp4Expansion& expansion) {
    const ByteLines& source = expansion.source;
    unsigned char* to = expansion.target;
    for (int group = 0; group < source.groups; ++group) {
        for (int line = 0; line < source.lines; ++line, to += expansion.pitch()) {
            for (int index = 0; index < 2 * source.length; ++index) {
                const u32 code = *source.at(group, line, index / 2) >> index % 2 * 4;
                to[index] = static_cast<unsigned char>(kFp4AsE4M3 >> 8 * (code & 7) | (code & 8) << 4);
            }
        }
    }
}

}  // namespace gemmsmith::cpu
