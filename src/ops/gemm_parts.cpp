#include "ops/gemm_parts.h"

#include <cmath>
#include <limits>

#include "core/settings.h"
#include "kernels/common/arithmetic.h"
#include "kernels/common/ue8m0.h"
#include "ops/overlap.h"
#include "ops/recipe.h"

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

void require_fp8(const Argument& operand) {
    if (operand.tensor().dtype == DType::kInt8) {
        refuse(operand.call(), operand.name(), " has dtype int8, which holds FP4, but FP4 is not supported yet. ",
               "Dequantise it, and quantise it again to float8_e4m3fn in blocks of ", kScaleBlock, " along K.");
    }
    operand.require_dtype({DType::kE4M3, DType::kE5M2}, "Quantise it first.");
}

void require_input_types(const GemmCall& call, const GemmArguments& arguments, const Argument& a, const Argument& b) {
    if (call.inputs == Inputs::kFP8) {
        require_fp8(a);
        require_fp8(b);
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

void require_scale_shape(const Argument& scales, const Argument& values, int rows_per_scale, bool has_other_recipe) {
    const std::int64_t groups = values.groups();
    const std::int64_t rows = ceil_div(values.rows(), rows_per_scale);
    const bool packed = holds_words(scales.tensor());
    const std::int64_t blocks = ceil_div(values.columns(), kScaleBlock * (packed ? kScalesPerWord : 1));
    const Shape needed = scales.shape_for(groups, rows, blocks);
    if (scales.has_shape(needed)) [[likely]] {
        return;
    }
    const int other_rows_per_scale = rows_per_scale == 1 ? kScaleRows : 1;
    std::string fix = packed ? "Packed int32 scales hold four blocks along K in each word."
                             : "Pass one scale for each block, partial ones too.";
    if (scales.has_shape(scales.shape_for(groups, blocks, rows))) {
        fix = concat("They look transposed: pass scales", scales.transpose_method(), ".");
    } else if (has_other_recipe &&
               scales.has_shape(scales.shape_for(groups, ceil_div(values.rows(), other_rows_per_scale), blocks))) {
        fix = concat("They fit another recipe: pass recipe=(1, ", other_rows_per_scale, ", ", kScaleBlock, ").");
    }
    refuse(values.call(), values.name(), "'s scales have shape ", scales.shape(), ", but ", values.name(), " is ",
           values.shape(), " in ", values.transposed() ? kScaleBlock : rows_per_scale, "x",
           values.transposed() ? rows_per_scale : kScaleBlock, " blocks, which needs ", needed.list(), ". ", fix);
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
    return {a, b, d};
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
        refuse(a.call(), "a is ", a.shape(), " and b is ", b.shape(), ", but they must be ", kAForms.of(a), " and ",
               kBForms.of(b), ". ", fix);
    }
    const Shape needed = d.shape_for(masked ? a.groups() : d.groups(), a.rows(), b.rows());
    if (!d.has_shape(needed)) {
        refuse(a.call(), "d has shape ", d.shape(), ", but a is ", a.shape(), " and b is ", b.shape(), ", which needs ",
               needed.list(), ". Pass an output of that shape.");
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
    const Granularity fallback{.b_rows = holds_words(arguments.b_scales) ? 1 : kScaleRows};
    const Granularity granularity = granularity_of(d.call(), arguments.recipe, fallback);
    std::optional<GemmProblem> problem = checked_output(tensors, arguments, b.groups() > 0 ? b.columns() : 0);
    if (!problem || problem->k == 0) {
        return problem;
    }
    problem->a.values = checked_input(a, d);
    problem->b.values = checked_input(b, d);
    if (is_fp8(a.tensor().dtype)) {
        const Argument a_scales = checked_scales(a, "a's scale tensor", arguments.a_scales);
        const Argument b_scales = checked_scales(b, "b's scale tensor", arguments.b_scales);
        require_scale_shape(a_scales, a, granularity.a_rows, false);
        require_scale_shape(b_scales, b, granularity.b_rows, true);
        problem->a.scales = checked_input(a_scales, d);
        problem->b.scales = checked_input(b_scales, d);
        problem->b.rows_per_scale = granularity.b_rows;
    }
    return problem;
}

Argument checked_scales(const Argument& values, const char* name, const std::optional<Tensor>& scales) {
    if (!scales) {
        refuse(values.call(), values.name(), " has no scales. Pass the FP8 data together with its float32 scales.");
    }
    const Argument factors(values.call(), name, *scales, values.transposed());
    require_rank(factors, std::max(values.tensor().rank, 2), kScaleForms);
    factors.require_device_of(values);
    factors.require_dtype({DType::kFP32, DType::kInt32}, "Convert it first, or view UE8M0 bytes as int32 words.");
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

Groups checked_groups(Grouping kind, std::int64_t count, const Argument& layout, const Argument& d) {
    layout.require_contiguous_rows();
    return {.kind = kind,
            .count = count,
            .layout = static_cast<const std::int32_t*>(checked_input(layout, d).data),
            .alignment = settings.contiguous_alignment};
}

}  // namespace gemmsmith::ops
