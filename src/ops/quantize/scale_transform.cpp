#include "ops/quantize/scale_transform.h"

#include "kernels/common/ue8m0.h"
#include "ops/args/argument.h"
#include "ops/args/gemm_parts.h"
#include "ops/args/recipe.h"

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

ScaleTransform transform_for(ScaleBlock block, DType dtype, bool may_pack) {
    if (is_scale_byte(dtype)) {
        return ScaleTransform::kPack;
    }
    if (dtype == DType::kInt32 || block.rows != 1) {
        return ScaleTransform::kKeep;
    }
    return block.k == kMxScaleBlock && may_pack ? ScaleTransform::kPack : ScaleTransform::kTranspose;
}

void require_size(const char* name, std::int64_t size) {
    if (size < 0 || size > kMaxExtent) {
        refuse(kCall, name, " is ", size, ", but must be from 0 to ", kMaxExtent, ".");
    }
}

}  // namespace

ScaleTransform required_scale_transform(const TransformArguments& arguments) {
    const ScaleBlock block = checked_block(arguments.recipe, arguments.is_sfa);
    const std::int64_t groups = arguments.num_groups.value_or(1);
    require_size("mn", arguments.mn);
    require_size("k", arguments.k);
    require_size("num_groups", groups);
    const Argument sf(kCall, "sf", arguments.sf);
    if (arguments.num_groups) {
        sf.require_rank(3, "[G, row blocks, K blocks] with num_groups");
    } else {
        sf.require_rank(2, "[row blocks, K blocks] without num_groups");
    }
    sf.require_dtype({DType::kFP32, DType::kInt32, DType::kUInt8, DType::kUE8M0});
    const bool packed = arguments.sf.dtype == DType::kInt32;

    const std::int64_t columns = ceil_div(arguments.k, block.k * (packed ? kScalesPerWord : 1));
    const Shape needed = sf.shape_for(groups, ceil_div(arguments.mn, block.rows), columns);
    if (!sf.has_shape(needed)) {
        refuse(kCall, "sf has shape ", sf.shape(), ", but mn is ", arguments.mn, " and k is ", arguments.k, " in ",
               block.rows, "x", block.k, " blocks", packed ? ", packed four to a word" : "", ", which needs ",
               needed.list(), ". Pass one scale for each block, partial ones too.");
    }
    return transform_for(block, arguments.sf.dtype, arguments.may_pack);
}

}  // namespace gemmsmith::ops
