// The ways in which one call holds several GEMMs, and the one reading of their layouts that every backend shares.
// A layout is in GPU memory and may hold anything, so each function here clamps it to the tensors.
#pragma once

#include "kernels/common/arithmetic.h"
#include "kernels/common/integers.h"

namespace gemmsmith {

enum class Grouping : unsigned char {
    kNone,

    // Groups of rows. Each has its own b.
    kRowIndices,  // layout[i] is the group of row i. A row whose entry names no group gets zeros
    kRowEnds,     // see span_to_end. The gap up to each aligned end gets zeros, and later rows are left alone
    kMasked,      // each group has its own a and d too, and layout[g] rows. Later rows are left alone

    // Groups along K. Each has its own c and d, and its own blocks of scales, which follow those of the group before.
    kKLengths,  // layout[g] is the group's length, and the groups follow each other
    kKEnds,     // see span_to_end

    // Groups of one size, with no layout. Each has its own a and b.
    kBatch,      // and its own c and d
    kSymmetric,  // the same, and b is a, so only one triangle of each result is computed
    kSummed,     // the results are added up into one d

    // A router's slots, unsorted (Slots in kernels/common/prologue.h). Each is a GEMM with one row, and its expert's b.
    kSlots,        // a has a row for each token, and d for each slot. That of a slot with no expert is left alone
    kSummedSlots,  // a has a row for each slot, and d for each token: the sum of its slots' results, each in BF16
};

constexpr bool has_slots(Grouping kind) {
    return kind == Grouping::kSlots || kind == Grouping::kSummedSlots;
}

constexpr bool is_batch(Grouping kind) {
    return kind == Grouping::kBatch || kind == Grouping::kSymmetric;
}

constexpr bool stacks_operands(Grouping kind) {
    return is_batch(kind) || kind == Grouping::kSummed;
}

constexpr bool groups_rows(Grouping kind) {
    return kind == Grouping::kRowIndices || kind == Grouping::kRowEnds || kind == Grouping::kMasked;
}

constexpr bool groups_k(Grouping kind) {
    return kind == Grouping::kKLengths || kind == Grouping::kKEnds;
}

struct Span {
    int first = 0;
    int length = 0;
};

constexpr int clamp_to(i64 value, int extent) {
    return static_cast<int>(smaller<i64>(larger<i64>(value, 0), extent));
}

// Where the group after one that ends at `end` starts.
constexpr int aligned_end(int end, int alignment, int extent) {
    return clamp_to(round_up(static_cast<u32>(clamp_to(end, extent)), static_cast<u32>(alignment)), extent);
}

// A group of a layout of end offsets. The first has a previous end of 0. One that ends before it starts is empty.
constexpr Span span_to_end(int previous_end, int end, int alignment, int extent) {
    const int first = aligned_end(previous_end, alignment, extent);
    return {first, larger(0, clamp_to(end, extent) - first)};
}

// The blocks of scales that a group along K takes. They cover its length rounded up to `scale_alignment`, which is 1
// for compact scales, and the groups' alignment for padded ones.
constexpr int blocks_of_group(int length, int scale_alignment, int extent, int block_size) {
    const auto covered = static_cast<u32>(aligned_end(length, scale_alignment, extent));
    return static_cast<int>(ceil_div(covered, static_cast<u32>(block_size)));
}

// A group of a layout of lengths, after groups whose lengths, each clamped to the extent, add up to `earlier`.
constexpr Span span_of_length(i64 earlier, int length, int extent) {
    const int first = clamp_to(earlier, extent);
    return {first, clamp_to(length, extent - first)};
}

}  // namespace gemmsmith
