#include "ops/gemm/describe.h"

#include "dispatch/run.h"
#include "ops/args/overlap.h"
#include "ops/args/packed_block.h"
#include "ops/args/recipe.h"

namespace gemmsmith::ops {
namespace {

// How messages write a tensor's dimensions.
struct Forms {
    const char* packed;
    std::array<const char*, 2> plain;  // without and with groups
    std::array<const char*, 2> transposed;

    [[nodiscard]] const char* of(const Argument& argument, int rank) const {
        return rank == 1 ? packed : (argument.transposed() ? transposed : plain)[rank - 2];
    }
    [[nodiscard]] const char* of(const Argument& argument) const { return of(argument, argument.rank()); }
};

constexpr Forms kAForms = {"[K * M], one group after another", {"[M, K]", "[G, M, K]"}, {"[K, M]", "[G, K, M]"}};
constexpr Forms kBForms = {"[K * N], one group after another", {"[N, K]", "[G, N, K]"}, {"[K, N]", "[G, K, N]"}};
constexpr Forms kDForms = {.plain = {"[M, N]", "[G, M, N]"}};

void require_rank(const Argument& argument, int rank, const Forms& forms) {
    argument.require_rank(rank, forms.of(argument, rank), rank == 1 ? kMaxSpanBytes : kMaxExtent);
    if (argument.groups() > kMaxGroups) {
        refuse(argument.call(), argument.name(), " has shape ", argument.shape(), ", but a call takes at most ",
               kMaxGroups, " groups. Split the call into smaller ones.");
    }
}

// The two FP4 values of a byte are neighbours along the dimension whose stride is 1. Where sizes of 1 or 0 leave a
// choice, this takes the one that gives the operand `rows` rows or, if that is 0, the `other` operand's K.
Argument paired(const Argument& operand, std::int64_t rows, const Argument& other) {
    if (!holds_fp4(operand)) {
        return operand;
    }
    if (is_prepacked(operand)) {
        if (operand.transposed() || operand.rank() == 1 || operand.columns() > kMaxExtent / 8) {
            refuse(operand.call(), operand.name(), " is int32 ", operand.shape(), ", as only pack_weight makes it, ",
                   "but this call cannot take that as [N, K / 8]. Use an nt call without groups along K.");
        }
        return operand.as_fp4(Pairs::kColumns);
    }
    if (operand.rank() == 1) {
        refuse(operand.call(), operand.name(), " has dtype ", operand.dtype(),
               ", which holds FP4, but groups that lie one after another must be FP8. Use the tn form.");
    }
    const Matrix matrix = operand.matrix();
    const bool empty = !operand.has_elements();
    const bool may_pair_columns = empty || matrix.column_stride == 1;
    const bool may_pair_rows = empty || operand.rows() == 1 || matrix.row_stride == 1;
    const bool fits_paired_rows = rows > 0 ? 2 * operand.rows() == rows : operand.columns() >= other.columns();
    if (!may_pair_columns && !(may_pair_rows && (operand.rows() > 1 || fits_paired_rows))) {
        refuse(operand.call(), operand.name(), " has dtype ", operand.dtype(), " and strides ", operand.strides(),
               ", but FP4 is paired along one of the last two dimensions, whose stride must be 1. ",
               "Pass a contiguous copy.");
    }
    const bool along_rows = !may_pair_columns || (may_pair_rows && fits_paired_rows);
    const Argument values = operand.as_fp4(along_rows ? Pairs::kRows : Pairs::kColumns);
    if (std::max(values.rows(), values.columns()) > kMaxExtent) {
        refuse(operand.call(), operand.name(), " has shape ", operand.shape(), " with two FP4 values in a byte, but ",
               "the largest size is ", kMaxExtent, ". Split the call into smaller ones.");
    }
    return values;
}

void require_input_types(const GemmCall& call, const GemmArguments& arguments, const Argument& a, const Argument& b) {
    for (const Argument* operand : {&a, &b}) {
        if (call.inputs == Inputs::kFP8) {
            operand->require_dtype(operand == &b ? types_of_weight(b, kQuantizedTypes) : kQuantizedTypes,
                                   "Quantise it first. The last three hold two FP4 values in a byte.");
        } else if (call.inputs == Inputs::k16Bit) {
            operand->require_dtype({DType::kBF16, DType::kFP16});
        } else {
            operand->require_dtype({DType::kBF16, DType::kFP16, DType::kFP32, DType::kE4M3, DType::kE5M2});
        }
    }
    if (call.inputs == Inputs::kFP8) {
        return;
    }
    if (a.dtype() != b.dtype() && !(is_fp8(a.dtype()) && is_fp8(b.dtype()))) {
        refuse(call.name, "a has dtype ", a.dtype(), ", but b has ", b.dtype(), ". Convert them to one dtype.");
    }
    require_absent(call.name, "a's scale tensor", arguments.a_scales.has_value());
    require_absent(call.name, "b's scale tensor", arguments.b_scales.has_value());
    require_absent(call.name, "a recipe", arguments.recipe.is_given());
}

}  // namespace

GemmTensors checked_tensors(const GemmCall& call, const GemmArguments& arguments, Ranks ranks) {
    const Argument a(call.name, "a", arguments.a, call.suffix == Suffix::kTN || call.suffix == Suffix::kTT);
    const Argument b(call.name, "b", arguments.b, call.suffix == Suffix::kNN || call.suffix == Suffix::kTN);
    const Argument d(call.name, "d", arguments.d);
    require_rank(a, ranks.a, kAForms);
    require_rank(b, ranks.b, kBForms);
    require_rank(d, ranks.d, kDForms);
    require_input_types(call, arguments, a, b);
    d.require_dtype(kFloatTypes, d.dtype() == DType::kE4M3 ? "For FP8 output, pass d with its scales, as a pair."
                                                           : "Convert it first.");
    b.require_device_of(a);
    d.require_device_of(a);
    require_output_within_limit(d);
    const Argument a_values = paired(a, d.rows(), d.rows() > 0 ? b : paired(b, d.columns(), a));
    return {a_values, paired(b, d.columns(), a_values), d, call.inputs == Inputs::kFP8};
}

void require_output_within_limit(const Argument& d) {
    const std::int64_t group_elements = d.rows() * d.columns();  // each size is below 2^31
    if (group_elements > kMaxOutputElements / std::max<std::int64_t>(d.groups(), 1)) {
        refuse(d.call(), d.name(), " has shape ", d.shape(), ", but the largest output has ", kMaxOutputElements,
               " elements. Split the call into smaller ones.");
    }
}

void require_matching_sizes(const GemmTensors& tensors) {
    const auto& [a, b, d, scaled] = tensors;
    const bool masked = a.rank() == 3;
    if (a.columns() != b.columns() || (masked && a.groups() != b.groups())) {
        std::string fix = concat("Pass operands with the same ", masked ? "G and K." : "K.");
        if (a.columns() != b.columns() && b.rows() == a.columns()) {
            fix = concat("b looks transposed: pass b", b.transpose_method(), ".");
        } else if (a.columns() != b.columns() && a.rows() == b.columns()) {
            fix = concat("a looks transposed: pass a", a.transpose_method(), ".");
        }
        refuse(a.call(), "a is ", sizes_of(a), " and b is ", sizes_of(b), ", but they must be ", kAForms.of(a), " and ",
               kBForms.of(b), ". ", fix);
    }
    const Shape needed = d.shape_for(masked ? a.groups() : d.groups(), a.rows(), b.rows());
    if (!d.has_shape(needed)) {
        refuse(a.call(), "d has shape ", d.shape(), ", but a is ", sizes_of(a), " and b is ", sizes_of(b),
               ", which needs ", needed, ". Pass an output of that shape.");
    }
}

void require_addend_fits(const Argument& c, const Argument& d, const char* form) {
    c.require_rank(d.rank(), form);
    c.require_device_of(d);
    if (!c.has_shape(d.shape())) {
        refuse(c.call(), "c has shape ", c.shape(), ", but d has ", d.shape(), ". Pass a c of d's shape.");
    }
    if (c.dtype() != d.dtype()) {
        refuse(c.call(), "c has dtype ", c.dtype(), ", but d has ", d.dtype(), ". Convert c to d's dtype.");
    }
}

void require_in_place_or_apart(const Argument& c, const Argument& d) {
    c.require_addressable();
    const Tensor& addend = c.tensor();
    const Tensor& output = d.tensor();
    bool in_place = addend.data == output.data;
    for (int dimension = 0; dimension < output.rank; ++dimension) {
        in_place = in_place && (output.shape[dimension] == 1 || addend.strides[dimension] == output.strides[dimension]);
    }
    if (!in_place && overlap(addend, output)) {
        refuse(c.call(), "c (at ", addend.data, ", strides ", c.strides(), ") partly overlaps d (at ", output.data,
               ", strides ", d.strides(), "). Pass d itself to accumulate in place, or a c that lies apart from it.");
    }
}

std::optional<GemmProblem> describe_output(const Argument& d, const GemmArguments& arguments, std::int64_t k) {
    std::optional<Argument> c;
    if (arguments.c) {
        require_addend_fits(c.emplace(d.call(), "c", *arguments.c), d, kDForms.of(d));
    }
    std::optional<Argument> bias;
    if (arguments.bias) {
        bias.emplace(d.call(), "bias", *arguments.bias).require(1, "[N]", kFloatTypes, d);
        bias->require_shape({d.shape().values.last(1)}, d, "Pass one value for each column.");
    }
    const float alpha = checked_factor(d.call(), "alpha", arguments.alpha);
    if (!d.has_elements()) {
        return std::nullopt;
    }
    d.require_contiguous_rows();
    d.require_writable();
    if (c) {
        c->require_contiguous_rows();
        require_in_place_or_apart(*c, d);
    }
    return GemmProblem{.call = d.call(),
                       .device = d.tensor().device,
                       .m = d.rows(),
                       .n = d.columns(),
                       .k = k,
                       .d = d.matrix(),
                       .epilogue = {.alpha = alpha,
                                    .bias = bias ? Outputs(d).input(*bias) : Matrix{},
                                    .c = c ? c->matrix() : Matrix{}},
                       .constant_weights = arguments.constant_weights};
}

std::optional<GemmProblem> describe_gemm(const GemmTensors& tensors, const GemmArguments& arguments) {
    const auto& [a, b, d, scaled] = tensors;
    require_matching_sizes(tensors);
    const Granularity blocks =
        granularity_of(d.call(), arguments.recipe, default_granularity(arguments), {{a.rows(), b.rows(), a.columns()}});
    std::optional<GemmProblem> problem = describe_output(d, arguments, b.groups() > 0 ? b.columns() : 0);
    if (!problem || problem->k == 0) {
        return problem;
    }
    if (scaled) {
        const ScaledArgument scaled_a{a, checked_scales(a, arguments.a_scales)};
        set_operands(*problem, scaled_a, {b, checked_scales(b, arguments.b_scales)}, blocks, d);
    } else {
        problem->a = checked_operand(a, d);
        problem->b = checked_operand(b, d);
    }
    return problem;
}

void run_described(const std::optional<GemmProblem>& problem, const GemmArguments& arguments,
                   const CallContext& context) {
    if (problem) {
        require_words_show_default(problem->call, arguments, problem->k, context);
        dispatch::run(*problem, context);
    }
}

}  // namespace gemmsmith::ops
