#include "ops/quantize/scale_layouts.h"

#include <bit>
#include <limits>
#include <string_view>

#include "core/check_level.h"
#include "core/settings.h"
#include "core/view_of.h"
#include "dispatch/operations.h"
#include "dispatch/verify/host_copy.h"
#include "ops/args/group_layout.h"
#include "ops/args/recipe.h"

namespace gemmsmith::ops {
namespace {

constexpr int kTmaAlignmentBytes = 16;

// `out` must be like `sf`, but for its dtype and its columns along K. Empty when it has no elements.
std::optional<ScaleCopy> checked_copy(const Argument& sf, const Argument& out, DType dtype, std::int64_t columns) {
    out.require(sf.rank(), "of the rank of sf", {dtype}, sf, "Pass an output of that dtype.");
    if (const Shape needed = out.shape_for(sf.groups(), sf.rows(), columns); !out.has_shape(needed)) {
        refuse(sf.call(), "out has shape ", out.shape(), ", but sf is ", sf.shape(), ", and the result is ", needed,
               ". Pass an output of that shape.");
    }
    if (!out.has_elements()) {
        return std::nullopt;
    }
    out.require_writable();
    return ScaleCopy{.source = view_of(Outputs(out).input(sf)),
                     .target = view_of(out.matrix()),
                     .groups = static_cast<int>(sf.groups()),
                     .rows = static_cast<int>(sf.rows()),
                     .source_columns = static_cast<int>(sf.columns()),
                     .target_columns = static_cast<int>(columns)};
}

// For GEMMSMITH_CHECK. Rows between groups may hold anything, so scales with a psum_layout are not examined.
void require_powers_of_two(const Argument& sf, const CallContext& context) {
    const dispatch::Reader reader(sf.call(), sf.tensor().device, context.stream);
    if (check_level() == CheckLevel::kNone || !reader.can_read()) {
        return;
    }
    for (std::int64_t group = 0; group < sf.groups(); ++group) {
        Matrix matrix = sf.matrix();
        matrix.data = static_cast<float*>(matrix.data) + group * matrix.group_stride;
        auto scales = dispatch::HostMatrix::copy(matrix, sf.rows(), sf.columns(), reader);
        for (std::int64_t row = 0; row < sf.rows(); ++row) {
            for (const float scale : scales.row(row, sf.columns())) {
                if (!packs_exactly(std::bit_cast<u32>(scale))) {
                    refuse(sf.call(), "sf holds ", scale, " in row ", row, " of matrix ", group,
                           ", but packed scales are powers of two from 2^-127 on. Quantise with ue8m0=True, or keep "
                           "them as float32, as disable_ue8m0_cast=True does.");
                }
            }
        }
    }
}

ScaleBlock checked_block(std::span<const std::int64_t> recipe, std::optional<bool> is_sfa) {
    if (recipe.size() != (is_sfa ? 3 : 2)) {
        refuse(kTransformScales, "recipe is ", List{recipe}, " and is_sfa is ", is_sfa ? "given" : "None",
               ". Give (gran_m, gran_n, gran_k) with is_sfa, or (gran_mn, gran_k) without.");
    }
    const std::int64_t rows = recipe[is_sfa.value_or(true) ? 0 : 1];
    const std::optional<ScaleBlock> block = block_of(rows, recipe.back(), /*is_b=*/true);
    if (!block) {
        refuse(kTransformScales, "recipe gives sf blocks of (", rows, ", ", recipe.back(),
               "), but a block has 1, 32 or 128 rows, and 32 or 128 of K. Quantise in such blocks.");
    }
    return *block;
}

}  // namespace

std::int64_t get_tma_aligned_size(std::int64_t x, std::int64_t element_size) {
    constexpr const char* kCall = "get_tma_aligned_size";
    constexpr std::int64_t kLargest = std::numeric_limits<std::int64_t>::max() - kTmaAlignmentBytes;
    if (element_size < 1 || kTmaAlignmentBytes % element_size != 0) {
        refuse(kCall, "element_size is ", element_size, ", but must be 1, 2, 4, 8 or 16. Give it in bytes.");
    }
    if (x < 0 || x > kLargest) {
        refuse(kCall, "x is ", x, ", but must be a number of elements from 0 to ", kLargest, ".");
    }
    return round_up(x, kTmaAlignmentBytes / element_size);
}

Argument checked_plain_scales(const char* call, const Tensor& tensor) {
    const Argument sf(call, "sf", tensor);
    sf.require_rank(tensor.rank < 3 ? 2 : 3, "[mn, S], or [G, mn, S] with groups");
    if (std::string_view(call) == kTransposeScales) {
        sf.require_dtype({DType::kFP32});
    } else {
        sf.require_dtype({DType::kFP32, DType::kUInt8, DType::kUE8M0});
    }
    return sf;
}

void transpose_scales(const char* call, const Tensor& sf, const Tensor& out, const CallContext& context) {
    const Argument source = checked_plain_scales(call, sf);
    const Argument target(call, "out", out);
    if (const auto copy = checked_copy(source, target, DType::kFP32, source.columns())) {
        dispatch::run_step(call, out.device, ScaleConversion{.copy = *copy}, context);
    }
}

void pack_scales(const char* call, const Tensor& sf, const std::optional<Tensor>& psum_layout, const Tensor& out,
                 const CallContext& context) {
    const Argument source = checked_plain_scales(call, sf);
    const Argument target(call, "out", out);
    std::optional<Argument> ends;
    if (psum_layout) {
        ends.emplace(call, "psum_layout", *psum_layout).require(1, "[G]", {DType::kInt32}, source);
        if (source.groups() > 1) {
            refuse(call, "sf has shape ", source.shape(),
                   ", but psum_layout describes the rows of one matrix. Pass [mn, S] scales, or no layout.");
        }
    }
    const auto copy = checked_copy(source, target, DType::kInt32, ceil_div(source.columns(), kScalesPerWord));
    if (!copy) {
        return;
    }
    ScaleConversion conversion{
        .copy = *copy, .from_bytes = holds_bytes(sf), .packs = true, .clears_gaps = ends.has_value()};
    if (ends) {
        conversion.row_ends = {.layout = checked_entries(*ends, target),
                               .count = static_cast<int>(ends->columns()),
                               .alignment = settings.contiguous_alignment};
    }
    if (!ends && !conversion.from_bytes) {
        require_powers_of_two(source, context);
    }
    dispatch::run_step(call, out.device, conversion, context);
}

std::int64_t k_grouped_packed_rows(const KGroupedScales& scales) {
    const char* call = kPackKGroupedScales;
    const Argument sf(call, "sf", scales.sf, /*transposed=*/true);
    sf.require_rank(2, "[S, mn]");
    sf.require_dtype({DType::kFP32});
    const Argument layout(call, "grouped_layout", scales.groups.grouped_layout);
    layout.require(1, "[G]", {DType::kInt32}, sf);
    checked_int(call, "gran_k", scales.gran_k, 1, kMaxExtent, " It is usually 128.");
    checked_int(call, "k_alignment", scales.k_alignment, 1, kMaxExtent, " It is usually 128.");
    const auto lengths = checked_lengths(scales.groups, layout.columns(), layout,
                                         {.value = scales.k_alignment, .name = "k_alignment"}, scales.gran_k);
    if (!lengths) {
        return most_words(sf.columns(), layout.columns());
    }
    if (!lengths->blocks.hold(sf.columns())) {
        refuse(call, "sf has shape ", sf.shape(), ", but the lengths in ks_cpu need ", lengths->blocks,
               " rows. Start a new block of gran_k, ", scales.gran_k, ", with each group.");
    }
    return lengths->words.most;
}

void pack_k_grouped_scales(const KGroupedScales& scales, const Tensor& out, const CallContext& context) {
    const char* call = kPackKGroupedScales;
    const std::int64_t words = k_grouped_packed_rows(scales);
    const Argument source(call, "sf", scales.sf, /*transposed=*/true);
    const Argument target(call, "out", out, /*transposed=*/true);
    const auto copy = checked_copy(source, target, DType::kInt32, words);
    if (!copy) {
        return;
    }
    const Argument layout(call, "grouped_layout", scales.groups.grouped_layout);
    const KAlignment alignment{.value = scales.k_alignment, .name = "k_alignment"};
    // The groups' ends may be known only on the device, so the kernel decides whether such scales are padded ones.
    const bool pads_if_room = may_be_padded(scales.groups, alignment.value, scales.gran_k) &&
                              source.columns() * scales.gran_k % alignment.value == 0;
    const bool padded = pads_if_room || said_to_be_padded(call, scales.groups, alignment, scales.gran_k);
    const BlockGroups groups{.layout = checked_entries(layout, target),
                             .grouping = scales.groups.use_psum_layout ? Grouping::kKEnds : Grouping::kKLengths,
                             .count = static_cast<int>(layout.columns()),
                             .alignment = static_cast<int>(scales.k_alignment),
                             .k = kMaxExtent,
                             .block_size = static_cast<int>(scales.gran_k),
                             .scale_alignment = padded ? static_cast<int>(alignment.value) : 1,
                             .pads_if_room = pads_if_room};

    dispatch::run_step(call, out.device, GroupPacking{.copy = *copy, .groups = groups}, context);
}

ScaleTransform required_scale_transform(const TransformArguments& arguments) {
    const ScaleBlock block = checked_block(arguments.recipe, arguments.is_sfa);
    const std::int64_t groups = arguments.num_groups.value_or(1);
    checked_int(kTransformScales, "mn", arguments.mn, 0);
    checked_int(kTransformScales, "k", arguments.k, 0);
    checked_int(kTransformScales, "num_groups", groups, 0);
    const Argument sf(kTransformScales, "sf", arguments.sf);
    sf.require_rank(arguments.num_groups ? 3 : 2, arguments.num_groups ? "[G, row blocks, K blocks] with num_groups"
                                                                       : "[row blocks, K blocks] without num_groups");
    sf.require_dtype(kScaleTypes);
    const Shape needed =
        sf.shape_for(groups, block.scale_rows(arguments.mn), block.scale_columns(arguments.k, arguments.sf));
    if (!sf.has_shape(needed)) {
        refuse(kTransformScales, "sf has shape ", sf.shape(), ", but mn is ", arguments.mn, " and k is ", arguments.k,
               " in ", block.rows, "x", block.k, " blocks", holds_words(arguments.sf) ? ", packed four to a word" : "",
               ", which needs ", needed, ". Pass one scale for each block, partial ones too.");
    }
    if (holds_bytes(arguments.sf)) {
        return ScaleTransform::kPack;
    }
    if (holds_words(arguments.sf) || block.rows != 1) {
        return ScaleTransform::kKeep;
    }
    return block.k == kMxScaleBlock && arguments.may_pack ? ScaleTransform::kPack : ScaleTransform::kTranspose;
}

}  // namespace gemmsmith::ops
