#include "ops/gemm/cast.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/settings.h"
#include "dispatch/operations.h"
#include "dispatch/workspace.h"
#include "ops/args/operand.h"
#include "ops/args/packed_block.h"

namespace gemmsmith::ops {
namespace {

constexpr int kOuter = 0;  // in a tensor that with_four_dimensions() made
constexpr int kMatrices = 1;
constexpr int kRows = 2;
constexpr int kColumns = 3;

// Puts sizes of 1 in front.
Tensor with_four_dimensions(const Tensor& tensor) {
    Tensor result{tensor.data, tensor.dtype, tensor.device, Tensor::kMaxRank, {1, 1, 1, 1}};
    std::copy_n(tensor.shape.begin(), tensor.rank, result.shape.end() - tensor.rank);
    std::copy_n(tensor.strides.begin(), tensor.rank, result.strides.end() - tensor.rank);
    return result;
}

// d with only `rank` dimensions, the last of which stands for all the rest, and is contiguous.
Tensor with_joined_columns(const Argument& d, int rank) {
    Tensor joined = d.tensor();
    std::int64_t columns = 1;
    for (int dimension = d.rank() - 1; dimension >= rank - 1; --dimension) {
        if (d.has_elements() && joined.shape[dimension] > 1 && joined.strides[dimension] != columns) {
            refuse(d.call(), "d has strides ", d.strides(), ", but it is cast along its last ",
                   rank == d.rank() ? "dimension" : "dimensions",
                   ", which must be contiguous. Pass a row-major tensor.");
        }
        columns *= joined.shape[dimension];
        if (columns > kMaxExtent) {
            refuse(d.call(), "d has shape ", d.shape(), ", but a row may have at most ", kMaxExtent,
                   " values. Split the call into smaller ones.");
        }
    }
    joined.rank = rank;
    joined.shape[rank - 1] = columns;
    joined.strides[rank - 1] = 1;
    return joined;
}

// The columns of d that share a scale. `rows` is d with its columns joined.
int checked_block(const Argument& d, const Tensor& rows, const Argument& scales, const CastArguments& cast) {
    const std::int64_t columns = rows.shape[rows.rank - 1];
    const auto shape_for = [&](int block) {
        std::array shape = rows.shape;
        shape[rows.rank - 1] = ScaleBlock{1, block}.scale_columns(columns, scales.tensor());
        return cast.tiled_scales ? decltype(shape){ceil_div(shape[0], kShuffledRows), shape[1], kShuffledRows} : shape;
    };
    const auto rank = static_cast<std::size_t>(cast.tiled_scales ? 3 : rows.rank);
    if (cast.block == 0 && fits_both_blocks(cast.scales, columns)) {
        refuse(d.call(), "d's scales are packed, and one word for ", columns, " columns fits blocks of ", kMxScaleBlock,
               " and of ", kScaleBlock, ". Pass them as float32, whose shape says which.");
    }
    std::string needed;
    for (const int block : {kScaleBlock, kMxScaleBlock}) {
        const std::array shape = shape_for(block);
        if (cast.block != 0 && cast.block != block) {
            continue;
        }
        if (scales.has_shape({std::span(shape).first(rank)})) {
            return block;
        }
        needed += concat(needed.empty() ? "" : " or ", List{std::span(shape).first(rank)}, " for blocks of 1x", block);
    }
    refuse(
        d.call(), "d's scales have shape ", scales.shape(), ", but d is ", d.shape(), ", which needs ", needed,
        holds_words(scales.tensor()) ? ". Packed int32 scales hold four blocks in each word." : ". Pass such scales.");
}

// Rounded to BF16, so that a clamped value is one that the GEMM could have given.
float checked_output_clamp(const char* call, std::optional<double> clamp) {
    if (!clamp || *clamp > std::numeric_limits<float>::max()) {
        return std::numeric_limits<float>::infinity();
    }
    if (std::isnan(*clamp) || *clamp <= 0) {
        refuse(call, "clamp_value is ", *clamp, ", but must be positive. Leave it out for no clamp.");
    }
    const u32 bits = bits_of_float(static_cast<float>(*clamp));
    return float_of_bits((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000);
}

// The step without its rows and scales, which differ from launch to launch.
Fp8Cast checked_fp8_cast(const Argument& d, const Tensor& rows, const CastArguments& cast, Outputs& outputs) {
    const Argument scales = d.scales(cast.scales);
    scales.require(cast.tiled_scales ? 3 : rows.rank, "d's shape, with its columns in blocks",
                   {DType::kFP32, DType::kInt32}, d, "Pass float32, or int32 for packed UE8M0.");
    if (cast.tiled_scales && (rows.rank != 2 || !holds_words(scales.tensor()))) {
        refuse(d.call(), "d is ", d.shape(), " with ", scales.dtype(),
               " scales, but the 128x4 layout is for the int32 scales of one matrix. Turn it off.");
    }
    const CastScales words = cast.tiled_scales ? CastScales::kTiledWords : CastScales::kWords;
    Fp8Cast step{.form = holds_words(scales.tensor()) ? words : CastScales::kFloats,
                 .block = checked_block(d, rows, scales, cast),
                 .clamp = checked_output_clamp(d.call(), cast.clamp),
                 .least_magnitude = static_cast<float>(cast.least_magnitude)};
    outputs.add(scales);
    if (cast.clamped_count) {
        const Argument count(d.call(), "clamped_count", *cast.clamped_count);
        count.require(1, "[1]", {DType::kInt32}, d);
        count.require_shape(Shape{{1}, 1}, d);
        step.clamped_count = static_cast<int*>(outputs.add(count).data);
    }
    return step;
}

// The GEMM's own checks see only the workspace, and so would miss an input that overlaps an output.
void require_inputs_apart(const char* call, const GemmArguments& arguments, const CastLayout& layout,
                          const Outputs& outputs) {
    const auto require_apart = [&](const char* name, const std::optional<Tensor>& tensor) {
        if (tensor && tensor->rank > 0) {
            const Argument input(call, name, *tensor);
            input.require_rank(tensor->rank, "", kMaxSpanBytes);
            outputs.input(input);
        }
    };
    require_apart("a", arguments.a);
    require_apart("a's scale tensor", arguments.a_scales);
    require_apart("b", arguments.b);
    require_apart("b's scale tensor", arguments.b_scales);
    require_apart("bias", arguments.bias);
    require_apart(layout.kind == Grouping::kMasked ? "masked_m" : "grouped_layout", layout.entries);
}

// A tensor of d's shape, still without memory, that has CastRows::source's padding after its joined columns.
Tensor result_like(const Tensor& d, int joined_rank, DType dtype) {
    Tensor result{nullptr, dtype, d.device, d.rank, d.shape};
    std::int64_t stride = 1;
    for (int dimension = d.rank - 1; dimension >= 0; --dimension) {
        result.strides[dimension] = stride;
        stride *= d.shape[dimension];
        stride = dimension == joined_rank - 1 ? round_up(stride, kCastRun) : stride;
    }
    return result;
}

// The matrices of a tensor from with_four_dimensions(), at one index of its outer dimension.
MatrixView matrices_at(const Tensor& tensor, std::int64_t index) {
    const int bytes = bytes_of(tensor.dtype);
    return {.data = static_cast<u8*>(tensor.data) + index * tensor.strides[kOuter] * bytes,
            .row_stride = tensor.strides[kRows] * bytes,
            .column_stride = tensor.strides[kColumns] * bytes,
            .group_stride = tensor.strides[kMatrices] * bytes};
}

// The step's sizes and groups, for a d from with_four_dimensions() that has elements.
CastRows checked_rows(const Argument& d, const Tensor& target, const CastLayout& layout) {
    const CastRows place{.matrices = static_cast<int>(target.shape[kMatrices]),
                         .rows = static_cast<int>(target.shape[kRows]),
                         .columns = static_cast<int>(target.shape[kColumns]),
                         .grouping = layout.kind,
                         .groups = layout.entries ? clamp_to(layout.entries->shape[0], kMaxGroups) : 0,
                         .alignment = settings.contiguous_alignment,
                         .layout = layout.entries ? static_cast<const int*>(layout.entries->data) : nullptr};
    if (place.chunks() > kMaxExtent) {
        refuse(d.call(), "d has shape ", d.shape(), ", but a cast takes at most ", kMaxExtent, " pieces of up to ",
               kCastChunk, " columns. Split the call into smaller ones.");
    }
    return place;
}

}  // namespace

void run_with_cast(const char* call, const GemmArguments& arguments, const CastArguments& cast,
                   const CastLayout& layout, const CallContext& context,
                   const std::function<void(const GemmArguments&)>& multiply) {
    if (!cast.scales && !cast.stochastic) {
        multiply(arguments);
        return;
    }
    const Argument d(call, "d", arguments.d);
    d.require_rank(std::clamp(d.rank(), 1, Tensor::kMaxRank), "[..., columns]");
    d.require_dtype({cast.scales ? DType::kE4M3 : DType::kBF16},
                    cast.scales ? "Only that type has scales." : "Only that type is rounded stochastically.");
    if (arguments.c) {
        refuse(call, "c was given, but ", cast.scales ? "an FP8" : "a stochastically rounded",
               " d takes none. Leave it out.");
    }
    Outputs outputs;
    outputs.add(d);
    const int scale_rank = cast.scales ? cast.scales->rank : d.rank();
    const int rank = std::min(d.rank(), cast.tiled_scales ? 2 : std::max(scale_rank, 2));
    // Rows that are left alone must stay rows.
    const Tensor rows = with_joined_columns(d, layout.kind == Grouping::kMasked ? d.rank() : rank);
    Fp8Cast to_fp8 = cast.scales ? checked_fp8_cast(d, rows, cast, outputs) : Fp8Cast{};
    require_inputs_apart(call, arguments, layout, outputs);

    GemmArguments plain = arguments;
    plain.d.dtype = cast.scales ? DType::kBF16 : DType::kFP32;
    if (!d.has_elements()) {
        multiply(plain);
        return;
    }
    const Tensor target = with_four_dimensions(rows);
    CastRows place = checked_rows(d, target, layout);
    plain.d = result_like(arguments.d, rows.rank, plain.d.dtype);
    const i64 elements = target.shape[kOuter] * place.matrices * place.rows * round_up<i64>(place.columns, kCastRun);
    dispatch::Workspace workspace(call, "the result before its cast", elements * bytes_of(plain.d.dtype),
                                  plain.d.device, context);
    plain.d.data = workspace.data();
    multiply(plain);
    if (layout.kind == Grouping::kRowEnds && place.groups == 0) {
        return;
    }

    const Tensor source = with_four_dimensions(with_joined_columns({call, "d", plain.d}, rows.rank));
    Tensor scales = with_four_dimensions(cast.scales.value_or(Tensor{}));
    if (cast.tiled_scales) {
        std::swap(scales.strides[kRows], scales.strides[kColumns]);
    }
    for (std::int64_t index = 0; index < target.shape[kOuter]; ++index) {
        place.source = matrices_at(source, index);
        place.target = matrices_at(target, index);
        if (cast.scales) {
            to_fp8.place = place;
            to_fp8.scales = matrices_at(scales, index);
            dispatch::run_step(call, target.device, to_fp8, context);
        } else {
            dispatch::run_step(call, target.device, StochasticRounding{place}, context);
        }
    }
}

}  // namespace gemmsmith::ops
