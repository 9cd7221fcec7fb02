#include "ops/gemm.h"

#include "ops/gemm_parts.h"
#include "ops/recipe.h"

namespace gemmsmith::ops {

std::optional<GemmProblem> describe_fp8_gemm_nt(const GemmArguments& arguments) {
    constexpr const char* kCall = "fp8_gemm_nt";
    const Argument a(kCall, "a", arguments.a);
    const Argument b(kCall, "b", arguments.b);
    const Argument d(kCall, "d", arguments.d);
    a.require_rank(2, "[M, K]");
    b.require_rank(2, "[N, K]");
    d.require_rank(2, "[M, N]");
    a.require_dtype({DType::kE4M3}, "Quantise it first.");
    b.require_dtype({DType::kE4M3}, "Quantise it first.");
    d.require_dtype({DType::kBF16, DType::kFP16, DType::kFP32});
    require_product(a, b, d);
    const Granularity granularity = granularity_of(kCall, arguments.recipe);

    std::optional<Argument> c;
    if (arguments.c) {
        c.emplace(kCall, "c", *arguments.c);
        c->require_rank(2, "[M, N]");
        require_addend_fits(*c, d);
    }
    std::optional<Argument> bias;
    if (arguments.bias) {
        bias.emplace(kCall, "bias", *arguments.bias);
        bias->require_rank(1, "[N]");
        require_bias_fits(*bias, d);
    }

    GemmProblem problem{.call = kCall,
                        .device = arguments.d.device,
                        .m = a.rows(),
                        .n = b.rows(),
                        .k = a.columns(),
                        .alpha = checked_alpha(kCall, arguments.alpha),
                        .constant_weights = arguments.constant_weights};
    if (problem.m == 0 || problem.n == 0) {
        return std::nullopt;
    }
    problem.d = checked_output(d);
    if (problem.k > 0) {
        problem.a = checked_scaled_operand(a, "a's scale tensor", arguments.a_scales, granularity.a_rows, d);
        problem.b = checked_scaled_operand(b, "b's scale tensor", arguments.b_scales, granularity.b_rows, d);
    }
    if (c) {
        problem.c = checked_addend(*c, d);
    }
    if (bias) {
        problem.bias = checked_input(*bias, d);
    }
    return problem;
}

void fp8_gemm_nt(const GemmArguments& arguments, const CallContext& context) {
    if (const auto problem = describe_fp8_gemm_nt(arguments)) {
        run(*problem, context);
    }
}

}  // namespace gemmsmith::ops
