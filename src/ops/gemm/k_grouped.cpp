// The GEMMs whose groups lie along K, as for weight gradients.
#include <algorithm>

#include "core/settings.h"
#include "dispatch/run.h"
#include "ops/args/group_layout.h"
#include "ops/args/packed_block.h"
#include "ops/args/recipe.h"
#include "ops/gemm/describe.h"

namespace gemmsmith::ops {
namespace {

// The K of all groups together, from the sizes of 1-D operands.
std::int64_t checked_packed_k(const GemmTensors& tensors) {
    const auto& [a, b, d, scaled] = tensors;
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

// The scales' size along K. If they were passed transposed it is the other size, so that the message can say so.
std::int64_t size_along_k(const Argument& scales, std::int64_t rows) {
    return scales.rows() != rows && scales.columns() == rows ? scales.rows() : scales.columns();
}

// Packed scales may have the spare words that packing without ks_cpu leaves.
void require_size_fits_lengths(const Argument& scales, const Argument& values, const HostLengths& lengths,
                               std::int64_t groups, int block_size) {
    const bool packed = holds_words(scales.tensor());
    const Bounds allowed =
        packed ? Bounds{.least = lengths.words.least, .most = most_words(lengths.blocks.most, groups)} : lengths.blocks;
    if (!allowed.hold(scales.columns())) {
        const Shape usual = scales.shape_for(1, scales.rows(), packed ? lengths.words.most : lengths.blocks.most);
        refuse(scales.call(), values.name(), "'s scales have shape ", scales.shape(),
               ", but the lengths in ks_cpu need ", allowed, packed ? " words" : " blocks", " along K, as in ", usual,
               ". Start a new block of ", block_size, packed ? ", and a new word," : "", " with each group.");
    }
}

// The blocks along K that the GEMM has room for. Each group may leave some of its last word unused.
std::int64_t room_for_blocks(const Argument& a_scales, const Argument& b_scales, const GemmProblem& problem,
                             const std::optional<HostLengths>& lengths) {
    if (!holds_words(a_scales.tensor())) {
        return a_scales.columns();
    }
    if (!holds_words(b_scales.tensor())) {
        return b_scales.columns();
    }
    const std::int64_t most =
        lengths ? lengths->blocks.most : ceil_div(problem.k, problem.a.format.block_k) + problem.groups.count;
    return std::min(most, a_scales.columns() * kScalesPerWord);
}

// Without ks_cpu or a recipe, scales for blocks of 32 could be mistaken for scales of 128 with spare columns.
void require_no_smaller_blocks(const Argument& scales, const GemmProblem& problem) {
    const bool packed = holds_words(scales.tensor());
    const std::int64_t most_blocks = ceil_div(problem.k, kScaleBlock) + problem.groups.count;
    const std::int64_t most = packed ? most_words(most_blocks, problem.groups.count) : most_blocks;
    if (scales.columns() > most && scales.columns() * (packed ? kScalesPerWord : 1) * kMxScaleBlock >= problem.k) {
        refuse(problem.call, scales.name(), " has shape ", scales.shape(), ", which is more than a K of ", problem.k,
               " can use in the default blocks of ", kScaleBlock, ", and fits blocks of ", kMxScaleBlock,
               ". Say which with a recipe, as in recipe=(1, 1, 32).");
    }
}

KAlignment alignment_setting() {
    return {.value = settings.contiguous_alignment, .name = "the alignment setting"};
}

// Whether the gaps between groups have scales. `scales` are packed only if those of both operands are.
bool is_padded(const Argument& scales, const KGroups& groups, const GemmProblem& problem,
               const std::optional<HostLengths>& lengths) {
    const char* call = problem.call;
    const KAlignment alignment = alignment_setting();
    const std::int64_t block_size = problem.a.format.block_k;
    const bool packed = holds_words(scales.tensor());
    if (said_to_be_padded(call, groups, alignment, block_size)) {
        if (const std::int64_t blocks = ceil_div(problem.k, block_size); !packed && scales.columns() < blocks) {
            refuse(call, scales.name(), " has shape ", scales.shape(), ", but with use_padded_sf_layout a K of ",
                   problem.k, " needs ", blocks, " blocks. Pass scales for the gaps too, or turn it off.");
        }
        return true;
    }
    if (!may_be_padded(groups, alignment.value, block_size)) {
        return false;
    }
    if (!packed) {  // compact scales that need so many blocks have no block in a gap, and are padded ones too
        return scales.columns() * block_size == problem.k;
    }
    // Each group starts a word, so the layouts differ only where padding can add one.
    const bool layouts_differ = kScalesPerWord * block_size % alignment.value != 0;
    if (layouts_differ && (!lengths || scales.columns() >= lengths->words.most)) {
        refuse(call, "both operands' scales are packed, with ", scales.columns(),
               " words along K, which for blocks of ", block_size, " and an alignment of ", alignment.value,
               " may be compact or padded. Pass ",
               "use_padded_sf_layout=True if the gaps between groups have scales, and False if not.");
    }
    return false;
}

void set_scaled_operands(GemmProblem& problem, const GemmTensors& tensors, const GemmArguments& arguments,
                         const KGroups& groups, const Granularity& blocks, const std::optional<HostLengths>& lengths) {
    const auto& [a, b, d, scaled] = tensors;
    const Argument a_scales = checked_scales(a, arguments.a_scales);
    const Argument b_scales = checked_scales(b, arguments.b_scales);
    const bool alike = holds_words(a_scales.tensor()) == holds_words(b_scales.tensor());
    const std::int64_t a_size = size_along_k(a_scales, problem.m);
    const std::int64_t b_size = alike ? a_size : size_along_k(b_scales, blocks.b.scale_rows(problem.n));
    if (lengths && a_scales.rows() == problem.m) {  // before b's scales are held to the size of a's
        require_size_fits_lengths(a_scales, a, *lengths, d.groups(), blocks.a.k);
    }
    set_operands(problem, {a, a_scales, {{problem.m, a_size}}}, {b, b_scales, {{problem.n, b_size}}}, blocks, d);
    if (lengths) {
        require_size_fits_lengths(b_scales, b, *lengths, d.groups(), blocks.a.k);
    } else if (!arguments.recipe.is_given()) {
        require_no_smaller_blocks(a_scales, problem);
        require_no_smaller_blocks(b_scales, problem);
    }
    if (a_size == 0 || b_size == 0) {  // every group is cut off at its start
        problem.k = 0;
        problem.a = problem.b = {};
        return;
    }
    if (holds_words(a_scales.tensor()) || holds_words(b_scales.tensor())) {
        problem.groups.scale_words = holds_words(a_scales.tensor()) ? a_size : b_size;
    }
    problem.groups.scale_blocks = room_for_blocks(a_scales, b_scales, problem, lengths);
    if (is_padded(holds_words(a_scales.tensor()) ? b_scales : a_scales, groups, problem, lengths)) {
        problem.groups.scale_alignment = problem.groups.alignment;
    }
}

}  // namespace

std::optional<GemmProblem> describe(const KGroupedCall& call, const GemmArguments& arguments, const KGroups& groups) {
    const bool packed = call.suffix == Suffix::kNT;
    require_absent(call.name, "bias", arguments.bias.has_value());
    if (packed && groups.use_psum_layout) {
        refuse(call.name, "use_psum_layout is on, but packed groups have no gaps. Pass lengths, or use ",
               kFp8KGroupedTn.name, ".");
    }
    const int rank = packed ? 1 : 2;
    const GemmTensors tensors = checked_tensors(call, arguments, {.a = rank, .b = rank, .d = 3});
    const auto& [a, b, d, scaled] = tensors;
    if (!packed) {
        require_matching_sizes(tensors);
    }
    const std::int64_t k = packed ? checked_packed_k(tensors) : a.columns();
    const Granularity granularity = granularity_of(call.name, arguments.recipe, {.b = {.rows = 1}});
    if (granularity.a.k != granularity.b.k) {
        refuse(call.name, "a has blocks of ", granularity.a.k, " along K and b of ", granularity.b.k,
               ", but groups along K need one size. Quantise both alike.");
    }
    const Argument layout(call.name, "grouped_layout", groups.grouped_layout);
    require_layout_fits(layout, "[G]", d.groups(), d);
    const std::optional<HostLengths> lengths =
        checked_lengths(groups, d.groups(), d, alignment_setting(), granularity.a.k);

    std::optional<GemmProblem> problem = describe_output(d, arguments, k);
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
    if (k > 0 && scaled) {
        set_scaled_operands(*problem, tensors, arguments, groups, granularity, lengths);
    } else if (k > 0) {
        problem->a = checked_operand(a, d);
        problem->b = checked_operand(b, d);
    }
    return problem;
}

void gemm(const KGroupedCall& call, const GemmArguments& arguments, const KGroups& groups, const CallContext& context) {
    if (const auto problem = describe(call, arguments, groups)) {
        if (problem->a.scales.data != nullptr) {
            const std::int64_t longest = groups.ks_cpu.empty() ? problem->k : std::ranges::max(groups.ks_cpu);
            require_words_show_default(call.name, arguments, longest, context);
        }
        dispatch::run(*problem, context, groups.ks_cpu);
    }
}

}  // namespace gemmsmith::ops
