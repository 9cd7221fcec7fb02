// Packs the scales of groups along K, and unpacks those of a GEMM's operands. The matrices are usually MN-major, so a
// warp takes a run of rows in one column of words at a time, and needs no shared memory.
#pragma once

#include "kernels/generic/scales/params.h"
#include "kernels/ptx/control.cuh"
#include "kernels/ptx/lanes.cuh"

namespace gemmsmith::generic {

constexpr int kRowsPerLane = kScaleRunRows / 32;

struct ScaleRun {
    int group;
    int word;
    int first_row;  // of this lane, whose other rows follow in steps of 32
    Span blocks;    // the blocks of K whose scales the word holds
};

DEVICE_INLINE i64 first_scale_run() {
    return i64{blockIdx.x} * (kScaleThreads / 32) + warp_index();
}

// A grid-stride loop of warps over the runs, from `index` on. Returns the index at which this warp should enter a
// second such loop, so that the two are balanced as one.
template <typename Visit>
DEVICE_INLINE i64 visit_runs(const ScaleCopy& copy, const BlockGroups& groups, int words, int blocks, i64 index,
                             const Visit& visit) {
    WordFinder<WarpLanes> finder(groups, blocks);
    const int down = ceil_div(copy.rows, kScaleRunRows);
    const i64 runs = scale_runs(copy, words);
    for (; index < runs; index += i64{gridDim.x} * (kScaleThreads / 32)) {
        const i64 column = index / down;
        const int word = static_cast<int>(column % words);
        visit(ScaleRun{.group = static_cast<int>(column / words),
                       .word = word,
                       .first_row = static_cast<int>(index % down) * kScaleRunRows + lane_index(),
                       .blocks = finder.blocks_in(word)});
    }
    return index - runs;
}

// How many of this lane's rows are inside the matrix.
DEVICE_INLINE int rows_inside(const ScaleCopy& copy, const ScaleRun& run) {
    return ceil_div(larger(copy.rows - run.first_row, 0), 32);
}

// Reads the first `count` of a lane's rows in one column. The others get `missing`.
DEVICE_INLINE void read_rows(const u8* from, i64 row_stride, int count, u32 missing, u32 (&values)[kRowsPerLane]) {
#pragma unroll
    for (int i = 0; i < kRowsPerLane; ++i) {
        values[i] = i < count ? ptx::load_global_32(from) : missing;
        from += 32 * row_stride;
    }
}

DEVICE_INLINE void write_rows(u8* to, i64 row_stride, int count, const u32 (&values)[kRowsPerLane]) {
#pragma unroll
    for (int i = 0; i < kRowsPerLane; ++i) {
        if (i < count) {
            *reinterpret_cast<u32*>(to) = values[i];
        }
        to += 32 * row_stride;
    }
}

DEVICE_INLINE void pack_run(const ScaleCopy& copy, const ScaleRun& run) {
    const int rows = rows_inside(copy, run);
    const u8* from = copy.source.at(run.group, run.first_row, run.blocks.first);
    u32 scales[kScalesPerWord][kRowsPerLane];
#pragma unroll
    for (int place = 0; place < kScalesPerWord; ++place) {
        read_rows(from, copy.source.row_stride, place < run.blocks.length ? rows : 0, 0, scales[place]);
        from += copy.source.column_stride;
    }
    u32 words[kRowsPerLane] = {};
#pragma unroll
    for (int place = 0; place < kScalesPerWord; ++place) {
#pragma unroll
        for (int i = 0; i < kRowsPerLane; ++i) {
            words[i] |= packed_scale(scales[place][i], place);
        }
    }
    write_rows(copy.target.at(run.group, run.first_row, run.word), copy.target.row_stride, rows, words);
}

DEVICE_INLINE void unpack_run(const ScaleCopy& copy, const ScaleRun& run) {
    const int rows = rows_inside(copy, run);
    u32 words[kRowsPerLane];
    read_rows(copy.source.at(run.group, run.first_row, run.word), copy.source.row_stride,
              run.word < copy.source_columns ? rows : 0, kWordOfNans, words);
    u8* to = copy.target.at(run.group, run.first_row, run.blocks.first);
#pragma unroll
    for (int place = 0; place < kScalesPerWord; ++place) {
        u32 scales[kRowsPerLane];
#pragma unroll
        for (int i = 0; i < kRowsPerLane; ++i) {
            scales[i] = unpacked_scale(words[i], place);
        }
        write_rows(to, copy.target.row_stride, place < run.blocks.length ? rows : 0, scales);
        to += copy.target.column_stride;
    }
}

DEVICE_INLINE void pack_groups(const StepParams<GroupPacking>& params) {
    const ScaleCopy& copy = params.step.copy;
    ptx::pdl_wait_then_trigger(params.pdl_trigger);
    visit_runs(copy, params.step.groups, copy.target_columns, copy.source_columns, first_scale_run(),
               [&](const ScaleRun& run) { pack_run(copy, run); });
}

DEVICE_INLINE i64 unpack_operand(const ScaleCopy& copy, const BlockGroups& groups, i64 index) {
    return visit_runs(copy, groups, words_to_unpack(copy, groups), copy.target_columns, index,
                      [&](const ScaleRun& run) { unpack_run(copy, run); });
}

DEVICE_INLINE void unpack_scales(const StepParams<Unpacking>& params) {
    const Unpacking& unpacking = params.step;
    ptx::pdl_wait_then_trigger(params.pdl_trigger);
    const i64 index = unpack_operand(unpacking.a, unpacking.groups, first_scale_run());
    unpack_operand(unpacking.b, unpacking.groups, index);
}

}  // namespace gemmsmith::generic
