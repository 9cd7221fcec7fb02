#include "ops/args/gemm_parts.h"

#include <cmath>
#include <limits>

#include "core/settings.h"
#include "kernels/common/arithmetic.h"
#include "kernels/common/ue8m0.h"
#include "ops/args/overlap.h"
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
    [[nodiscard]] const char* of(const Argument& argument) const { return of(argument, argument.tensor().rank); }
};

constexpr Forms kAForms = {"[K * M], one group after another", {"[M, K]", "[G, M, K]"}, {"[K, M]", "[G, K, M]"}};
constexpr Forms kBForms = {"[K * N], one group after another", {"[N, K]", "[G, N, K]"}, {"[K, N]", "[G, K, N]"}};
constexpr Forms kDForms = {.plain = {"[M, N]", "[G, M, N]"}};
constexpr Forms kScaleForms = {.plain = {"[row blocks, K blocks]", "[G, row blocks, K blocks]"},
                               .transposed = {"[K blocks, row blocks]", "[G, K blocks, row blocks]"}};

void require_rank(const Argument& argument, int rank, const Forms& forms) {
    argument.require_rank(rank, forms.of(argument, rank), rank == 1 ? kMaxSpanBytes : kMaxExtent);
    if (argument.groups() > kMaxGroups) {
        refuse(argument.call(), argument.name(), " has shape ", argument.shape(), ", but a call takes at most ",
               kMaxGroups, " groups. Split the call into smaller ones.");
    }
}

void require_quantised(const Argument& operand) {
    operand.require_dtype({DType::kE4M3, DType::kE5M2, DType::kInt8, DType::kUInt8, DType::kE2M1},
                          "Quantise it first. The last three hold two FP4 values in a byte.");
}

// FP4 is paired along the dimension whose stride is 1. Where sizes of 1 or 0 leave a choice, it is made so that the
// operand has `rows`, or without rows so that it has the `other` operand's K.
Argument paired(const Argument& operand, std::int64_t rows, const Argument& other) {
    if (!is_fp4(operand.tensor().dtype)) {
        return operand;
    }
    if (operand.tensor().rank == 1) {
        refuse(operand.call(), operand.name(), " has dtype ", operand.tensor().dtype,
               ", which holds FP4, but groups that lie one after another must be FP8. Use the tn form.");
    }
    const Matrix matrix = operand.matrix();
    const bool empty = operand.groups() == 0 || operand.rows() == 0 || operand.columns() == 0;
    const bool may_pair_columns = empty || matrix.column_stride == 1;
    const bool may_pair_rows = empty || operand.rows() == 1 || matrix.row_stride == 1;
    const bool fits_paired_rows = rows > 0 ? 2 * operand.rows() == rows : operand.columns() >= other.columns();
    if (!may_pair_columns && !(may_pair_rows && (operand.rows() > 1 || fits_paired_rows))) {
        refuse(operand.call(), operand.name(), " has dtype ", operand.tensor().dtype, " and strides ",
               operand.strides(), ", but FP4 is paired along one of the last two dimensions, whose stride must be 1. ",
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

// Its shape for messages, which for FP4 also gives the sizes that count.
std::string sizes_of(const Argument& values) {
    if (values.pairs() == Pairs::kNone) {
        return concat(values.shape());
    }
    const Shape sizes = values.shape_for(values.groups(), values.rows(), values.columns());
    return concat(values.shape(), " (", sizes.list(), " values of FP4, paired along the stride of 1)");
}

void require_input_types(const GemmCall& call, const GemmArguments& arguments, const Argument& a, const Argument& b) {
    if (call.inputs == Inputs::kFP8) {
        require_quantised(a);
        require_quantised(b);
        return;
    }
    a.require_dtype({DType::kBF16, DType::kFP16});
    b.require_dtype({DType::kBF16, DType::kFP16});
    if (a.tensor().dtype != b.tensor().dtype) {
        refuse(call.name, "a has dtype ", a.tensor().dtype, ", but b has ", b.tensor().dtype,
               ". Convert them to one dtype.");
    }
    require_absent(call, "a's scale tensor", arguments.a_scales.has_value());
    require_absent(call, "b's scale tensor", arguments.b_scales.has_value());
    require_absent(call, "a recipe", arguments.recipe.both || arguments.recipe.a || arguments.recipe.b);
}

void require_addend_fits(const Argument& c, const Argument& d) {
    c.require_rank(d.tensor().rank, kDForms.of(d));
    c.require_device_of(d);
    if (!c.has_shape(d.shape_for(d.groups(), d.rows(), d.columns()))) {
        refuse(c.call(), "c has shape ", c.shape(), ", but d has ", d.shape(), ". Pass a c of d's shape.");
    }
    if (c.tensor().dtype != d.tensor().dtype) {
        refuse(c.call(), "c has dtype ", c.tensor().dtype, ", but d has ", d.tensor().dtype,
               ". Convert c to d's dtype.");
    }
}

void require_bias_fits(const Argument& bias, const Argument& d) {
    bias.require_rank(1, "[N]");
    bias.require_device_of(d);
    bias.require_dtype({DType::kBF16, DType::kFP16, DType::kFP32});
    if (bias.columns() != d.columns()) {
        refuse(bias.call(), "bias has shape ", bias.shape(), ", but d is ", d.shape(), ", which needs [", d.columns(),
               "]. Pass one value for each column.");
    }
}

float checked_alpha(const char* call, double alpha) {
    if (std::isnan(alpha) || std::abs(alpha) > std::numeric_limits<float>::max()) {
        refuse(call, "alpha is ", alpha, ", but must be finite as a float32.");
    }
    return static_cast<float>(alpha);
}

Matrix checked_addend(const Argument& c, const Argument& d) {
    c.require_addressable();
    c.require_contiguous_rows();
    const Matrix addend = c.matrix();
    const Matrix output = d.matrix();
    const bool in_place = addend.data == output.data && addend.row_stride == output.row_stride &&
                          addend.group_stride == output.group_stride;
    if (!in_place && overlap(c.tensor(), d.tensor())) {
        refuse(c.call(), "c (at ", addend.data, ", strides ", c.strides(), ") partly overlaps d (at ", d.tensor().data,
               ", strides ", d.strides(), "). Pass d itself to accumulate in place, or a c that lies apart from it.");
    }
    return addend;
}

Shape scale_shape(const Argument& scales, const Argument& values, ScaleBlock block) {
    const int k = block.k * (holds_words(scales.tensor()) ? kScalesPerWord : 1);
    return scales.shape_for(values.groups(), ceil_div(values.rows(), block.rows), ceil_div(values.columns(), k));
}

// `wanted` if the scales fit it, or else the first block of up to `most_rows` that they fit.
std::optional<ScaleBlock> fitting_block(const Argument& scales, const Argument& values, ScaleBlock wanted,
                                        int most_rows) {
    const auto fits = [&](ScaleBlock block) {
        return block.rows <= most_rows && scales.has_shape(scale_shape(scales, values, block));
    };
    if (fits(wanted)) {
        return wanted;
    }
    const auto* found = std::ranges::find_if(kScaleBlocks, fits);
    return found == kScaleBlocks.end() ? std::nullopt : std::optional(*found);
}

[[noreturn]] void refuse_scale_shape(const Argument& scales, const Argument& values, ScaleBlock block,
                                     const std::optional<Granularity>& fitting) {
    const Shape needed = scale_shape(scales, values, block);
    std::string fix = holds_words(scales.tensor()) ? "Packed int32 scales hold four blocks along K in each word."
                                                   : "Pass one scale for each block, partial ones too.";
    if (scales.shape_for(scales.groups(), scales.columns(), scales.rows()).sizes == needed.sizes) {
        fix = concat("They look transposed: pass scales", scales.transpose_method(), ".");
    } else if (fitting) {
        fix = concat(holds_words(scales.tensor()) ? fix + " " : "", "They fit another recipe: pass ",
                     spelling_of(*fitting), ".");
    }
    refuse(values.call(), values.name(), "'s scales have shape ", scales.shape(), ", but ", values.name(), " is ",
           sizes_of(values), " in ", values.transposed() ? block.k : block.rows, "x",
           values.transposed() ? block.rows : block.k, " blocks, which needs ", needed.list(), ". ", fix);
}

void require_scale_shapes(const GemmTensors& tensors, const Argument& a_scales, const Argument& b_scales,
                          const Granularity& granularity) {
    const std::optional<ScaleBlock> a = fitting_block(a_scales, tensors.a, granularity.a, 1);
    const std::optional<ScaleBlock> b = fitting_block(b_scales, tensors.b, granularity.b, kScaleRows);
    const std::optional<Granularity> fitting = a && b ? std::optional(Granularity{*a, *b}) : std::nullopt;
    if (a != granularity.a) {
        refuse_scale_shape(a_scales, tensors.a, granularity.a, fitting);
    }
    if (b != granularity.b) {
        refuse_scale_shape(b_scales, tensors.b, granularity.b, fitting);
    }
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
    d.require_dtype({DType::kBF16, DType::kFP16, DType::kFP32});
    b.require_device_of(a);
    d.require_device_of(a);
    const std::int64_t group_elements = d.rows() * d.columns();  // each size is below 2^31
    if (group_elements > kMaxOutputElements || group_elements * d.groups() > kMaxOutputElements) {
        refuse(call.name, "d has shape ", d.shape(), ", but the largest output has ", kMaxOutputElements,
               " elements. Split the call into smaller ones.");
    }
    const Argument a_values = paired(a, d.rows(), d.rows() > 0 ? b : paired(b, d.columns(), a));
    return {a_values, paired(b, d.columns(), a_values), d};
}

void require_absent(const GemmCall& call, const char* name, bool given) {
    if (given) {
        refuse(call.name, name, " was given, but this call takes none. Leave it out.");
    }
}

void require_product(const GemmTensors& tensors) {
    const auto& [a, b, d] = tensors;
    const bool masked = a.tensor().rank == 3;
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
               ", which needs ", needed.list(), ". Pass an output of that shape.");
    }
}

std::optional<GemmProblem> checked_output(const GemmTensors& tensors, const GemmArguments& arguments, std::int64_t k) {
    const Argument& d = tensors.d;
    std::optional<Argument> c;
    if (arguments.c) {
        require_addend_fits(c.emplace(d.call(), "c", *arguments.c), d);
    }
    std::optional<Argument> bias;
    if (arguments.bias) {
        require_bias_fits(bias.emplace(d.call(), "bias", *arguments.bias), d);
    }
    const float alpha = checked_alpha(d.call(), arguments.alpha);
    if (d.groups() == 0 || d.rows() == 0 || d.columns() == 0) {
        return std::nullopt;
    }
    d.require_addressable();
    d.require_contiguous_rows();
    d.require_distinct_elements();
    return GemmProblem{.call = d.call(),
                       .device = d.tensor().device,
                       .m = d.rows(),
                       .n = d.columns(),
                       .k = k,
                       .d = d.matrix(),
                       .c = c ? checked_addend(*c, d) : Matrix{},
                       .bias = bias ? checked_input(*bias, d) : Matrix{},
                       .alpha = alpha,
                       .constant_weights = arguments.constant_weights};
}

std::optional<GemmProblem> checked_product(const GemmTensors& tensors, const GemmArguments& arguments) {
    const auto& [a, b, d] = tensors;
    require_product(tensors);
    const Granularity granularity = granularity_of(d.call(), arguments.recipe, default_granularity(arguments));
    std::optional<GemmProblem> problem = checked_output(tensors, arguments, b.groups() > 0 ? b.columns() : 0);
    if (!problem || problem->k == 0) {
        return problem;
    }
    problem->a = checked_values(a, d);
    problem->b = checked_values(b, d);
    if (is_fp8(a.tensor().dtype) || is_fp4(a.tensor().dtype)) {
        const Argument a_scales = checked_scales(a, "a's scale tensor", arguments.a_scales, true);
        const Argument b_scales = checked_scales(b, "b's scale tensor", arguments.b_scales, true);
        require_scale_shapes(tensors, a_scales, b_scales, granularity);
        problem->a.scales = checked_input(a_scales, d);
        problem->a.k_per_scale = granularity.a.k;
        problem->b.scales = checked_input(b_scales, d);
        problem->b.rows_per_scale = granularity.b.rows;
        problem->b.k_per_scale = granularity.b.k;
    }
    return problem;
}

Argument checked_scales(const Argument& values, const char* name, const std::optional<Tensor>& scales,
                        bool takes_bytes) {
    if (!scales) {
        refuse(values.call(), values.name(), " has no scales. Pass the FP8 data together with its float32 scales.");
    }
    const Argument factors(values.call(), name, *scales, values.transposed());
    require_rank(factors, std::max(values.tensor().rank, 2), kScaleForms);
    factors.require_device_of(values);
    if (takes_bytes) {
        factors.require_dtype({DType::kFP32, DType::kInt32, DType::kUInt8, DType::kUE8M0});
    } else {
        factors.require_dtype({DType::kFP32, DType::kInt32}, "Convert it first, or view UE8M0 bytes as int32 words.");
    }
    return factors;
}

void require_layout_fits(const Argument& layout, const char* form, std::int64_t size, const Argument& source) {
    layout.require_rank(1, form);
    layout.require_dtype({DType::kInt32});
    layout.require_device_of(source);
    if (layout.columns() != size) {
        refuse(layout.call(), layout.name(), " has shape ", layout.shape(), ", but must be ", form, ", and ",
               source.name(), " is ", source.shape(), ". Pass ", size, " entries.");
    }
}

Matrix checked_input(const Argument& input, const Argument& d) {
    input.require_addressable();
    d.require_apart_from(input);
    return input.matrix();
}

Operand checked_values(const Argument& values, const Argument& d) {
    return {.values = checked_input(values, d), .pairs_rows = values.pairs() == Pairs::kRows};
}

Groups checked_groups(Grouping kind, std::int64_t count, const Argument& layout, const Argument& d) {
    layout.require_contiguous_rows();
    return {.kind = kind,
            .count = count,
            .layout = static_cast<const std::int32_t*>(checked_input(layout, d).data),
            .alignment = settings.contiguous_alignment};
}

}  // namespace gemmsmith::ops
