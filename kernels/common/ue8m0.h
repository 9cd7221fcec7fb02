// Packed UE8M0 scales. A 32-bit word holds the exponents of four blocks along K, the first in its lowest byte.
#pragma once

#include "kernels/common/schedule/group_schedules.h"
#include "kernels/common/schedule/grouping.h"

namespace gemmsmith {

constexpr int kScalesPerWord = 4;
constexpr u32 kWordOfNans = 0xffffffff;

// The bits of the float 2^(byte - 127). That is subnormal for 0, and 255 is NaN: both set the top bit of the mantissa.
constexpr u32 unpacked_scale(u32 word, int place) {
    const u32 byte = word >> 8 * place & 0xff;
    return byte << 23 | (byte == 0 || byte == 0xff ? 1U << 22 : 0);
}

// Whether a UE8M0 byte can represent the float with these bits. Zero, the scale of a block of zeros, counts as 2^-127.
constexpr bool packs_exactly(u32 bits) {
    return (bits & 0x807fffff) == 0 || bits == unpacked_scale(0, 0);
}

// The byte for a float's bits, shifted to its place in a word. A scale that UE8M0 cannot represent becomes NaN.
constexpr u32 packed_scale(u32 bits, int place) {
    return (packs_exactly(bits) ? bits >> 23 : 0xff) << 8 * place;
}

// Where shuffled scales keep a row's scales: within each 128 rows, row 32q + r is at 4r + q. Mega MoE's weights have
// this layout.
constexpr int kShuffledRows = 128;
constexpr int shuffled_row(int row) {
    return (row & -kShuffledRows) + 4 * (row & 31) + (row >> 5 & 3);
}

// The most words that `blocks` can need, when each of `groups` starts a new word.
constexpr i64 most_words(i64 blocks, i64 groups) {
    return (blocks + (kScalesPerWord - 1) * groups) / kScalesPerWord;
}

// Groups along K, each of which starts a new block and a new word. With Grouping::kNone all of K is one group.
struct BlockGroups {
    const int* layout = nullptr;
    Grouping grouping = Grouping::kNone;
    int count = 1;
    int alignment = 1;
    int k = 0;
    int block_size = 1;
    int scale_alignment = 1;    // as for blocks_of_group
    bool pads_if_room = false;  // `scale_alignment` counts only if there are blocks up to the last aligned end
};

// Finds the blocks that each word holds. `Lanes` reads the layout, as for k_span_of(), which numbers the blocks alike.
template <typename Lanes>
class WordFinder {
public:
    // No block from `blocks` on is ever returned, whatever the layout holds.
    constexpr WordFinder(const BlockGroups& groups, int blocks) : groups_(groups), blocks_(blocks) {
        if (groups.pads_if_room && groups.count > 0) {
            const int end = aligned_end(Lanes::load(groups.layout[groups.count - 1]), groups.alignment, groups.k);
            groups_.scale_alignment = end <= i64{blocks} * groups.block_size ? groups.scale_alignment : 1;
        }
    }

    // Empty for a spare word. Each search resumes from the previous one, so `word` must not decrease.
    constexpr Span blocks_in(int word) {
        if (groups_.grouping == Grouping::kNone) {
            return span_of_length(i64{word} * kScalesPerWord, kScalesPerWord, blocks_);
        }
        const Skipped skipped = Lanes::skip_within(groups_.count - group_, word - first_word_, [&](int index) {
            return static_cast<u32>(ceil_div(blocks_of(group_ + index), kScalesPerWord));
        });
        first_block_ += Lanes::sum(skipped.count, [&](int index) { return blocks_of(group_ + index); });
        first_word_ += static_cast<int>(skipped.sum);
        group_ += skipped.count;
        if (group_ == groups_.count) {
            return {};
        }
        const int earlier = (word - first_word_) * kScalesPerWord;
        return span_of_length(first_block_ + earlier, smaller(blocks_of(group_) - earlier, kScalesPerWord), blocks_);
    }

private:
    [[nodiscard]] constexpr int blocks_of(int group) const {
        const int value = Lanes::load(groups_.layout[group]);
        int length = clamp_to(value, groups_.k);
        if (groups_.grouping == Grouping::kKEnds) {
            const int previous_end = group == 0 ? 0 : Lanes::load(groups_.layout[group - 1]);
            length = span_to_end(previous_end, value, groups_.alignment, groups_.k).length;
        }
        return blocks_of_group(length, groups_.scale_alignment, groups_.k, groups_.block_size);
    }

    BlockGroups groups_;
    int blocks_;
    int group_ = 0;
    int first_word_ = 0;  // of group_
    i64 first_block_ = 0;
};

}  // namespace gemmsmith
