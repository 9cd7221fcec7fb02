#include "ops/gemm/skip_head_mid.h"

#include <algorithm>

#include "dispatch/run.h"
#include "ops/args/gemm_parts.h"
#include "ops/args/packed_block.h"

namespace gemmsmith::ops {
namespace {

template <typename... Parts>
[[noreturn]] void refuse_splits(const HeadSplits& splits, const Parts&... reason) {
    refuse(kSkipHeadMid.name, "head_splits is (", splits.left, ", ", splits.mid, ", ", splits.right, "), but ",
           reason...);
}

void require_heads_fit(const GemmTensors& tensors, const HeadSplits& splits) {
    const auto& [a, b, d] = tensors;
    const auto [least, most] = std::minmax({splits.left, splits.mid, splits.right});
    if (least < 0 || most > kMaxExtent || splits.left + splits.right == 0) {
        refuse_splits(splits, "each must be from 0 to ", kMaxExtent,
                      ", and left + right must be positive. Pass the widths (left, mid, right) of one head.");
    }
    const std::int64_t head = splits.left + splits.right;
    if (b.rows() % head != 0) {
        refuse_splits(splits, "b is ", b.shape(), ", whose N is not a multiple of left + right, ", head,
                      ". Pass a b of whole heads.");
    }
    const std::int64_t heads = b.rows() / head;
    if (const Shape needed = d.shape_for(1, a.rows(), heads * (head + splits.mid)); !d.has_shape(needed)) {
        refuse(d.call(), "d has shape ", d.shape(), ", but a is ", a.shape(), " and b has ", heads,
               " heads, which with their mid columns needs ", needed.list(), ". Pass an output of that shape.");
    }
}

// The product's own checks see only the first N columns of d.
void require_apart_from_inputs(const Argument& d, const GemmArguments& arguments) {
    d.require_apart_from({d.call(), "a", arguments.a});
    d.require_apart_from({d.call(), "b", arguments.b});
    d.require_apart_from({d.call(), "a's scale tensor", *arguments.a_scales});
    d.require_apart_from({d.call(), "b's scale tensor", *arguments.b_scales});
}

}  // namespace

void gemm_skipping_head_mid(const GemmArguments& arguments, const HeadSplits& splits, const CallContext& context) {
    require_absent(kSkipHeadMid, "c", arguments.c.has_value());
    require_absent(kSkipHeadMid, "bias", arguments.bias.has_value());
    const GemmTensors tensors = checked_tensors(kSkipHeadMid, arguments, {.a = 2, .b = 2, .d = 2});
    const auto& [a, b, d] = tensors;
    Tensor without_gaps = arguments.d;
    without_gaps.shape = {a.rows(), b.rows()};
    const GemmTensors product{a, b, {d.call(), "d", without_gaps}};
    require_product(product);
    require_heads_fit(tensors, splits);
    if (d.rows() > 0 && d.columns() > 0) {
        d.require_addressable();
        d.require_contiguous_rows();
        d.require_distinct_elements();
    }
    std::optional<GemmProblem> problem = checked_product(product, arguments);
    if (!problem) {
        return;
    }
    if (problem->k > 0) {
        require_apart_from_inputs(d, arguments);
    }
    problem->d = d.matrix();
    problem->gaps = {.left = static_cast<int>(splits.left),
                     .mid = static_cast<int>(splits.mid),
                     .right = static_cast<int>(splits.right)};
    require_words_show_default(d.call(), arguments, problem->k, context);
    run(*problem, context);
}

}  // namespace gemmsmith::ops
