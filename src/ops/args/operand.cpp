#include "ops/args/operand.h"

#include <algorithm>

#include "kernels/common/prepacked.h"

namespace gemmsmith::ops {
namespace {

Shape scale_shape(const Argument& values, const Argument& scales, const ScaleRule& rule, ScaleBlock block) {
    if (rule.grouped_extents) {
        const auto [rows, columns] = *rule.grouped_extents;
        return scales.shape_for(1, block.scale_rows(rows), columns);
    }
    return scales.shape_for(values.groups(), block.scale_rows(values.rows()),
                            block.scale_columns(values.columns(), scales.tensor()));
}

bool may_have(ScaleBlock block, const Argument& values, const Argument& scales) {
    return !block.spans_an_extent() || (is_fp8(values.dtype()) && scales.dtype() == DType::kFP32);
}

[[noreturn]] void refuse_scale_shape(const Argument& values, const Argument& scales, const ScaleRule& rule) {
    const ScaleBlock block = rule.blocks.front();
    const auto [rows, k] = block.sizes_in(values);
    if (!may_have(block, values, scales)) {
        refuse(values.call(), values.name(), " is ", values.dtype(), " with ", scales.dtype(),
               " scales, but blocks of ", rows, "x", k,
               ", which span a whole dimension, need FP8 with float32 scales. Convert them first.");
    }
    const Shape needed = scale_shape(values, scales, rule, block);
    const bool packed = holds_words(scales.tensor());
    std::string fix = rule.advice ? rule.advice() : "";
    if (scales.shape_for(scales.groups(), scales.columns(), scales.rows()).sizes == needed.sizes) {
        fix = concat("They look transposed: pass scales", scales.transpose_method(), ".");
    } else if (packed) {
        fix = concat("Packed int32 scales hold four blocks along K in each word.", fix.empty() ? "" : " ", fix);
    } else if (fix.empty()) {
        fix = "Pass one scale for each block, partial ones too.";
    }
    const std::string groups = rule.grouped_extents ? concat(", and the groups have ", rule.grouped_extents->back(),
                                                             packed ? " words" : " blocks", " along K")
                                                    : "";
    refuse(values.call(), values.name(), "'s scales have shape ", scales.shape(), ", but ", values.name(), " is ",
           sizes_of(values), " in ", values.transposed() ? k : rows, "x", values.transposed() ? rows : k, " blocks",
           groups, ", which needs ", needed, ". ", fix);
}

// Only whole slabs can be sliced off such a weight, and nothing along K.
Operand prepacked_operand(const Argument& values, const Argument& scales, const ScaleRule& rule,
                          const Outputs& outputs) {
    using namespace prepacked;
    const Shape needed = scales.shape_for(values.groups(), values.rows() / kSlabRows, scale_bytes(values.columns()));
    if (values.rows() % kSlabRows != 0 || values.columns() % kMultipleOfK != 0 || scales.dtype() != DType::kUInt8 ||
        !scales.has_shape(needed)) {
        refuse(values.call(), values.name(), " is int32 ", values.shape(), ", as only pack_weight makes it, but its ",
               scales.dtype(), " scales ", scales.shape(),
               " do not belong to that. Pass both tensors that it returned, or plain FP4 as int8 or uint8.");
    }
    if (std::ranges::find(rule.blocks, ScaleBlock{1, kMxScaleBlock}) == rule.blocks.end()) {
        refuse(values.call(), values.name(),
               " comes from pack_weight, whose blocks are 1x32, but the call names others. ",
               "Pass recipe_b=(1, 32), or no recipe.");
    }
    Operand operand{.values = outputs.input(values), .scales = outputs.input(scales), .format = kPrepackedMxFp4};
    operand.values.dtype = DType::kE2M1;
    operand.values.row_stride *= sizeof(u32);
    operand.values.group_stride *= sizeof(u32);
    const auto is_aligned = [](const Matrix& matrix) {
        return matrix.column_stride == 1 &&
               (reinterpret_cast<i64>(matrix.data) | matrix.row_stride | matrix.group_stride) % 16 == 0;
    };
    if (values.has_elements() && !(is_aligned(operand.values) && operand.values.row_stride == values.columns() / 2 &&
                                   is_aligned(operand.scales) && operand.scales.row_stride == scales.columns())) {
        refuse(values.call(), values.name(), " comes from pack_weight, but has strides ", values.strides(), " and ",
               scales.strides(), ", or does not start at a multiple of 16 bytes. Pass it as it was returned.");
    }
    return operand;
}

}  // namespace

Argument paired_along_k(const Argument& weight) {
    if (!holds_fp4(weight)) {
        return weight;
    }
    if (weight.has_elements()) {
        weight.require_contiguous_rows();
    }
    return weight.as_fp4(Pairs::kColumns);
}

std::optional<Tensor> with_full_rank(std::optional<Tensor> scales, const Argument& weight) {
    if (!scales || scales->rank >= weight.rank() || !is_fp8(weight.dtype()) || holds_words(*scales)) {
        return scales;
    }
    const bool stacked = weight.rank() == 3;
    const std::int64_t rows = scales->rank == weight.rank() - 1 ? scales->shape[scales->rank - 1] : 1;
    if ((rows != 1 && rows != weight.rows()) ||
        (stacked && (scales->rank == 0 || scales->shape[0] != weight.groups()))) {
        refuse(weight.call(), weight.name(), "'s scales have shape ", weight.scales(scales).shape(), ", but ",
               weight.name(), " is ", weight.shape(), ", which needs ",
               List{weight.shape().values.first(weight.rank() - 1)}, " per channel, ",
               stacked ? concat("[", weight.groups(), "] per expert") : "[] per tensor", ", or ", weight.rank(),
               "-D scales for blocks. If its parts have a scale each, repeat those for their rows.");
    }
    for (; scales->rank < weight.rank(); ++scales->rank) {
        scales->shape[scales->rank] = 1;
    }
    return scales;
}

std::string sizes_of(const Argument& values) {
    if (values.pairs() == Pairs::kNone) {
        return concat(values.shape());
    }
    return concat(values.shape(), " (", values.shape_for(values.groups(), values.rows(), values.columns()),
                  " values of FP4, paired along the stride of 1)");
}

Argument checked_scales(const Argument& values, const std::optional<Tensor>& given, std::initializer_list<DType> dtypes,
                        const char* fix) {
    const Argument scales = values.scales(given);
    const bool grouped = values.rank() == 3;
    const char* plain = grouped ? "[G, row blocks, K blocks]" : "[row blocks, K blocks]";
    const char* transposed = grouped ? "[G, K blocks, row blocks]" : "[K blocks, row blocks]";
    scales.require(grouped ? 3 : 2, values.transposed() ? transposed : plain, dtypes, values, fix);
    return scales;
}

std::optional<ScaleBlock> fitting_block(const Argument& values, const Argument& scales, const ScaleRule& rule) {
    const auto found = std::ranges::find_if(rule.blocks, [&](ScaleBlock block) {
        return may_have(block, values, scales) && scales.has_shape(scale_shape(values, scales, rule, block));
    });
    return found == rule.blocks.end() ? std::nullopt : std::optional(*found);
}

Operand checked_operand(const Argument& values, const Outputs& outputs) {
    const DType element = values.pairs() == Pairs::kNone ? values.dtype() : DType::kE2M1;
    Operand operand{
        .values = outputs.input(values), .format = {.element = element}, .pairs_rows = values.pairs() == Pairs::kRows};
    operand.values.dtype = element;  // an empty tensor's too
    return operand;
}

Operand checked_operand(const Argument& values, const Argument& scales, const ScaleRule& rule, const Outputs& outputs) {
    if (is_prepacked(values)) {
        return prepacked_operand(values, scales, rule, outputs);
    }
    Operand operand = checked_operand(values, outputs);
    const std::optional<ScaleBlock> block = fitting_block(values, scales, rule);
    if (!block) {
        refuse_scale_shape(values, scales, rule);
    }
    operand.scales = outputs.input(scales);
    operand.format.scale = scales.dtype() == DType::kFP32 ? ScaleType::kFP32 : ScaleType::kUE8M0;
    operand.format.block_rows = block->rows;
    operand.format.block_k = block->k;
    return operand;
}

}  // namespace gemmsmith::ops
