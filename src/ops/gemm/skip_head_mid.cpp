// A dense FP8 GEMM whose columns are heads, with a gap left in each head of d.
#include <algorithm>

#include "ops/gemm/describe.h"

namespace gemmsmith::ops {
namespace {

template <typename... Parts>
[[noreturn]] void refuse_splits(const HeadSplits& splits, const Parts&... reason) {
    refuse(kSkipHeadMid.name, "head_splits is (", splits.left, ", ", splits.mid, ", ", splits.right, "), but ",
           reason...);
}

void require_heads_fit(const GemmTensors& tensors, const HeadSplits& splits) {
    const auto& [a, b, d, scaled] = tensors;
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
               " heads, which with their mid columns needs ", needed, ". Pass an output of that shape.");
    }
}

}  // namespace

void gemm_skipping_head_mid(const GemmArguments& arguments, const HeadSplits& splits, const CallContext& context) {
    require_absent(kSkipHeadMid.name, "c", arguments.c.has_value());
    require_absent(kSkipHeadMid.name, "bias", arguments.bias.has_value());
    const GemmTensors tensors = checked_tensors(kSkipHeadMid, arguments, {.a = 2, .b = 2, .d = 2});
    const auto& [a, b, d, scaled] = tensors;
    Tensor without_gaps = arguments.d;
    without_gaps.shape = {a.rows(), b.rows()};
    const GemmTensors gapless{a, b, {d.call(), "d", without_gaps}, scaled};
    require_matching_sizes(gapless);
    require_heads_fit(tensors, splits);
    if (d.has_elements()) {
        d.require_contiguous_rows();
        d.require_writable();
    }
    std::optional<GemmProblem> problem = describe_gemm(gapless, arguments);
    if (!problem) {
        return;
    }
    if (problem->k > 0) {  // so far, the inputs were only kept apart from the first N columns of d
        for (const Argument& input : {a, b, a.scales(arguments.a_scales), b.scales(arguments.b_scales)}) {
            Outputs(d).input(input);
        }
    }
    problem->d = d.matrix();
    problem->epilogue.gaps = {.left = static_cast<int>(splits.left),
                              .mid = static_cast<int>(splits.mid),
                              .right = static_cast<int>(splits.right)};
    run_described(problem, arguments, context);
}

}  // namespace gemmsmith::ops
