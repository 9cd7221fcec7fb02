// Groups along K. A small kernel reads their layout and writes a table in the workspace, with two tensor maps
// for each group. A map ends where its group does, so TMA fills the last K block with zeros, and no map changes in use.
#pragma once

#include "kernels/common/dtype.h"
#include "kernels/common/schedule/grouping.h"
#include "kernels/common/tensor_map.h"

namespace gemmsmith {

struct alignas(16) KSpan {
    int first = 0;
    int length = 0;
    int first_block = 0;  // of the scales, and of a repacked operand
    int pitch = 0;  // of a packed group's rows: its length, before it is clamped to the blocks of scales that exist
};

struct alignas(128) KGroup {
    TensorMap a;
    TensorMap b;
    KSpan span;
};

struct KLayout {
    const int* values;
    Grouping grouping;
    int groups;
    int alignment;
    int k;
    int blocks;  // of K, that the scales or a repacked operand have room for
    int block_size = kScaleBlock;
    int scale_alignment = 1;  // as for blocks_of_group
};

// `Lanes` reads the layout with a whole warp on the GPU (kernels/ptx/lanes.cuh), and with a loop in the host's tests.
template <typename Lanes>
constexpr KSpan k_span_of(const KLayout& layout, int group) {
    const auto span_alone = [&](int index) {
        const int value = Lanes::load(layout.values[index]);
        if (layout.grouping == Grouping::kKLengths) {
            return span_of_length(0, value, layout.k);
        }
        return span_to_end(index == 0 ? 0 : Lanes::load(layout.values[index - 1]), value, layout.alignment, layout.k);
    };
    Span span = span_alone(group);
    if (layout.grouping == Grouping::kKLengths) {
        span = span_of_length(Lanes::sum(group, [&](int index) { return span_alone(index).length; }), span.length,
                              layout.k);
    }
    const i64 earlier = Lanes::sum(group, [&](int index) {
        return blocks_of_group(span_alone(index).length, layout.scale_alignment, layout.k, layout.block_size);
    });
    const int first_block = clamp_to(earlier, layout.blocks);
    const int length = clamp_to(i64{layout.blocks - first_block} * layout.block_size, span.length);
    return {.first = span.first, .length = length, .first_block = first_block, .pitch = span.length};
}

// Where an operand's groups lie. Strides count bytes.
struct KOperand {
    TensorMap map;  // the type, box and swizzle for every group
    const u8* data;
    i64 stride_of_first;  // a group starts at data + first * stride_of_first + first_block * stride_of_block
    i64 stride_of_block;
    i64 outer_stride;
    int rows;
    bool transposed;
    bool packed;  // each group is its own row-major matrix of bytes
};

struct KTableParams {
    KOperand a;
    KOperand b;
    KLayout layout;
    KGroup* table;
    bool pdl_trigger;  // as in GemmParams

    static constexpr int kWarps = 4;
};

}  // namespace gemmsmith
