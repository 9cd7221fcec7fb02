#include <algorithm>

#include "core/settings.h"
#include "kernels/common/arithmetic.h"
#include "ops/gemm.h"
#include "ops/gemm_parts.h"
#include "ops/recipe.h"
#include "ops/run.h"

namespace gemmsmith::ops {
namespace {

// The K of all groups together, from the sizes of 1-D operands.
std::int64_t checked_packed_k(const GemmTensors& tensors) {
    const auto& [a, b, d] = tensors;
    const std::int64_t k = (a.columns() + b.columns()) / std::max<std::int64_t>(d.rows() + d.columns(), 1);
    if (a.columns() != k * d.rows() || b.columns() != k * d.columns()) {
        refuse(a.call(), "a is ", a.shape(), " and b is ", b.shape(), ", but d is ", d.shape(), ", which needs [K * ",
               d.rows(), "] and [K * ", d.columns(), "]. Pass the same groups in both, one after another.");
    }
    if (k > kMaxExtent) {
        refuse(a.call(), "a is ", a.shape(), ", which makes K ", k, ", but the largest size is ", kMaxExtent,
               ". Split the call into smaller ones.");
    }
    a.require_contiguous_rows();
    b.require_contiguous_rows();
    return k;
}

// What ks_cpu says of the tensors. Lengths that were rounded up only bound the blocks of scales.
struct HostLengths {
    std::int64_t sum = 0;
    std::int64_t least_blocks = 0;
    std::int64_t most_blocks = 0;
    bool fit_16 = true;
};

std::optional<HostLengths> checked_lengths(const KGroups& groups, const Argument& d) {
    if (groups.ks_cpu.empty()) {
        return std::nullopt;
    }
    if (std::ssize(groups.ks_cpu) != d.groups()) {
        refuse(d.call(), "ks_cpu has ", groups.ks_cpu.size(), " lengths, but d is ", d.shape(), ", which needs ",
               d.groups(), ". Pass one for each group, or none.");
    }
    const int rounding = groups.use_psum_layout ? settings.contiguous_alignment.load() : 1;
    HostLengths lengths{.fit_16 = !groups.use_psum_layout};
    for (std::size_t group = 0; group < groups.ks_cpu.size(); ++group) {
        const std::int64_t length = groups.ks_cpu[group];
        if (length < 0 || length > kMaxExtent) {
            refuse(d.call(), "ks_cpu[", group, "] is ", length, ", but a length must be from 0 to ", kMaxExtent, ".");
        }
        if (groups.use_psum_layout && length % rounding != 0) {
            refuse(d.call(), "ks_cpu[", group, "] is ", length,
                   ", but with use_psum_layout it must be a multiple of the alignment setting, ", rounding,
                   ". Round the lengths up, or pass none.");
        }
        lengths.sum += length;
        lengths.least_blocks += ceil_div(std::max<std::int64_t>(length - rounding + 1, 0), kScaleBlock);
        lengths.most_blocks += ceil_div(length, kScaleBlock);
        lengths.fit_16 = lengths.fit_16 && length % 16 == 0;
    }
    return lengths;
}

void require_block_count(const Argument& a_scales, const HostLengths& lengths) {
    if (a_scales.columns() < lengths.least_blocks || a_scales.columns() > lengths.most_blocks) {
        const bool exact = lengths.least_blocks == lengths.most_blocks;
        refuse(a_scales.call(), "a's scales have shape ", a_scales.shape(), ", but the lengths in ks_cpu need ",
               exact ? "" : concat("from ", lengths.least_blocks, " to "), lengths.most_blocks,
               " blocks along K, as in ", a_scales.shape_for(1, a_scales.rows(), lengths.most_blocks).list(),
               ". Start a new block of ", kScaleBlock, " with each group.");
    }
}

// `other_recipe` is the rows to a scale that another recipe would give these values.
void require_scale_rows(const Argument& scales, const Argument& values, std::int64_t extent, int rows_per_scale,
                        std::optional<int> other_recipe, std::int64_t blocks, const Argument& d) {
    const std::int64_t rows = ceil_div(extent, rows_per_scale);
    const Shape needed = scales.shape_for(1, rows, blocks);
    if (scales.has_shape(needed)) {
        return;
    }
    std::string fix = "Pass one scale for each block of the recipe.";
    if (other_recipe && scales.has_shape(scales.shape_for(1, ceil_div(extent, *other_recipe), blocks))) {
        fix = concat("They fit another recipe: pass recipe=(1, ", *other_recipe, ", ", kScaleBlock, ").");
    } else if (scales.has_shape(scales.shape_for(1, blocks, rows))) {
        fix = "They look transposed: pass scales.t().";
    }
    refuse(d.call(), values.name(), "'s scales have shape ", scales.shape(), ", but d is ", d.shape(),
           " and the groups have ", blocks, " blocks along K, which needs ", needed.list(), ". ", fix);
}

void add_scales(GemmProblem& problem, const GemmTensors& tensors, const GemmArguments& arguments,
                Granularity granularity, const std::optional<HostLengths>& lengths) {
    const auto& [a, b, d] = tensors;
    const Argument a_scales = checked_scales(a, "a's scale tensor", arguments.a_scales);
    const Argument b_scales = checked_scales(b, "b's scale tensor", arguments.b_scales);
    // The size that is not M, so that scales passed transposed are reported with the shape that they should have.
    const bool transposed = a_scales.rows() != problem.m && a_scales.columns() == problem.m;
    const std::int64_t blocks = transposed ? a_scales.rows() : a_scales.columns();
    require_scale_rows(a_scales, a, problem.m, 1, std::nullopt, blocks, d);
    if (lengths) {
        require_block_count(a_scales, *lengths);
    }
    require_scale_rows(b_scales, b, problem.n, granularity.b_rows, granularity.b_rows == 1 ? kScaleRows : 1, blocks, d);
    if (blocks == 0) {  // every group is cut off at its start
        problem.k = 0;
        return;
    }
    problem.a.scales = checked_input(a_scales, d);
    problem.b.scales = checked_input(b_scales, d);
    problem.b.rows_per_scale = granularity.b_rows;
    problem.groups.scale_blocks = blocks;
}

}  // namespace

std::optional<GemmProblem> describe(const KGroupedCall& call, const GemmArguments& arguments, const KGroups& groups) {
    const bool packed = call.suffix == Suffix::kNT;
    require_absent(call, "bias", arguments.bias.has_value());
    if (packed && groups.use_psum_layout) {
        refuse(call.name, "use_psum_layout is on, but packed groups have no gaps. Pass lengths, or use ",
               kFp8KGroupedTn.name, ".");
    }
    const int rank = packed ? 1 : 2;
    const GemmTensors tensors = checked_tensors(call, arguments, {.a = rank, .b = rank, .d = 3});
    const auto& [a, b, d] = tensors;
    if (!packed) {
        require_product(tensors);
    }
    const std::int64_t k = packed ? checked_packed_k(tensors) : a.columns();
    const Granularity granularity = granularity_of(call.name, arguments.recipe, {.b_rows = 1});
    const Argument layout(call.name, "grouped_layout", groups.grouped_layout);
    require_layout_fits(layout, "[G]", d.groups(), d);
    const std::optional<HostLengths> lengths = checked_lengths(groups, d);

    std::optional<GemmProblem> problem = checked_output(tensors, arguments, k);
    if (!problem) {
        return problem;
    }
    if (lengths && lengths->sum != k) {
        refuse(call.name, "ks_cpu adds up to ", lengths->sum, ", but a is ", a.shape(), " and d is ", d.shape(),
               ", which makes K ", k, ". Pass the groups' lengths, or none if the operands have room to spare.");
    }
    const Grouping kind = groups.use_psum_layout ? Grouping::kKEnds : Grouping::kKLengths;
    problem->groups = checked_groups(kind, d.groups(), layout, d);
    problem->groups.packed = packed;
    problem->groups.lengths_fit_16 = lengths && lengths->fit_16;
    if (k > 0) {
        problem->a.values = checked_input(a, d);
        problem->b.values = checked_input(b, d);
        if (call.inputs == Inputs::kFP8) {
            add_scales(*problem, tensors, arguments, granularity, lengths);
        }
    }
    return problem;
}

void gemm(const KGroupedCall& call, const GemmArguments& arguments, const KGroups& groups, const CallContext& context) {
    if (const auto problem = describe(call, arguments, groups)) {
        run(*problem, context, groups.ks_cpu);
    }
}

}  // namespace gemmsmith::ops
