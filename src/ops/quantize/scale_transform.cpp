// What transform_sf_into_required_layout checks and decides.
#include "ops/args/recipe.h"
#include "ops/quantize/scale_layouts.h"

namespace gemmsmith::ops {
namespace {

constexpr const char* kCall = kTransformScales;

ScaleBlock checked_block(std::span<const std::int64_t> recipe, std::optional<bool> is_sfa) {
    if (recipe.size() != (is_sfa ? 3 : 2)) {
        refuse(kCall, "recipe is ", List{recipe}, " and is_sfa is ", is_sfa ? "given" : "None",
               ". Give (gran_m, gran_n, gran_k) with is_sfa, or (gran_mn, gran_k) without.");
    }
    const std::int64_t rows = recipe[is_sfa.value_or(true) ? 0 : 1];
    if (!is_scale_block(rows, recipe.back())) {
        refuse(kCall, "recipe gives sf blocks of (", rows, ", ", recipe.back(),
               "), but a block has 1, 32 or 128 rows, and 32 or 128 of K. Quantise in such blocks.");
    }
    return {static_cast<int>(rows), static_cast<int>(recipe.back())};
}

ScaleTransform transform_for(ScaleBlock block, const Tensor& sf, bool may_pack) {
    if (holds_bytes(sf)) {
        return ScaleTransform::kPack;
    }
    if (holds_words(sf) || block.rows != 1) {
        return ScaleTransform::kKeep;
    }
    return block.k == kMxScaleBlock && may_pack ? ScaleTransform::kPack : ScaleTransform::kTranspose;
}

}  // namespace

ScaleTransform required_scale_transform(const TransformArguments& arguments) {
    const ScaleBlock block = checked_block(arguments.recipe, arguments.is_sfa);
    const std::int64_t groups = arguments.num_groups.value_or(1);
    checked_int(kCall, "mn", arguments.mn, 0);
    checked_int(kCall, "k", arguments.k, 0);
    checked_int(kCall, "num_groups", groups, 0);
    const Argument sf(kCall, "sf", arguments.sf);
    if (arguments.num_groups) {
        sf.require_rank(3, "[G, row blocks, K blocks] with num_groups");
    } else {
        sf.require_rank(2, "[row blocks, K blocks] without num_groups");
    }
    sf.require_dtype(kScaleTypes);
    const Shape needed =
        sf.shape_for(groups, block.scale_rows(arguments.mn), block.scale_columns(arguments.k, arguments.sf));
    if (!sf.has_shape(needed)) {
        refuse(kCall, "sf has shape ", sf.shape(), ", but mn is ", arguments.mn, " and k is ", arguments.k, " in ",
               block.rows, "x", block.k, " blocks", holds_words(arguments.sf) ? ", packed four to a word" : "",
               ", which needs ", needed, ". Pass one scale for each block, partial ones too.");
    }
    return transform_for(block, arguments.sf, arguments.may_pack);
}

}  // namespace gemmsmith::ops
