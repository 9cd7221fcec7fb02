// One export for every GEMM and einsum whose result is cast, so that the usual calls convert no more arguments.
#include "ops/gemm/cast.h"

#include <string>

#include "api/python/export.h"
#include "api/python/framework.h"
#include "api/python/gemm_arguments.h"
#include "ops/args/argument.h"
#include "ops/einsum/einsum.h"

namespace gemmsmith::python {
namespace {

template <typename... Calls>
auto find_call(const std::string& name, const Calls&... calls) {
    const std::common_type_t<Calls...>* found = nullptr;
    ((found = name == calls.name ? &calls : found), ...);
    return found;
}

// Each family reads only its own arguments.
void gemm_with_cast(const std::string& name, DLTensor* a, const OptionalTensor& a_scales, DLTensor* b,
                    const OptionalTensor& b_scales, const OptionalTriple& recipe, const OptionalPair& recipe_a,
                    const OptionalPair& recipe_b, DLTensor* d, const OptionalNumber& alpha, const OptionalTensor& c,
                    const OptionalTensor& bias, bool constant_weights, const std::string& expr, bool use_cublaslt,
                    const OptionalTensor& layout, bool use_psum_layout, const Optional<std::int64_t>& expected_m,
                    const Optional<Integers>& ks_cpu, const Optional<bool>& padded, const OptionalTensor& d_scales,
                    std::int64_t block, bool stochastic, bool tiled_scales, const OptionalNumber& clamp,
                    double least_magnitude, const OptionalTensor& clamped_count) {
    using namespace ops;
    const char* call = name.c_str();
    GemmArguments arguments =
        to_arguments(call, a, a_scales, b, b_scales, d, to_recipe(recipe, recipe_a, recipe_b), alpha);
    arguments.c = to_tensor(c, call, "c");
    arguments.bias = to_tensor(bias, call, "bias");
    arguments.constant_weights = constant_weights;
    const CastArguments cast{.scales = to_tensor(d_scales, call, "d's scales"),
                             .block = block,
                             .stochastic = stochastic,
                             .tiled_scales = tiled_scales,
                             .clamp = to_optional(clamp),
                             .least_magnitude = least_magnitude,
                             .clamped_count = to_tensor(clamped_count, call, "clamped_count")};
    const auto entries = [&](const char* argument) {
        if (!layout.has_value()) {
            refuse(call, argument, " is None, but must be a tensor.");
        }
        return to_tensor(*layout, call, argument);
    };
    Framework framework(arguments.d.device);
    const CallContext context = framework.context();

    if (const auto* dense = find_call(name, kFp8GemmNt, kFp8GemmNn, kFp8GemmTn, kFp8GemmTt, kBf16GemmNt, kBf16GemmNn,
                                      kBf16GemmTn, kBf16GemmTt)) {
        ops::gemm_with_cast(*dense, arguments, cast, context);
    } else if (const auto* contiguous =
                   find_call(name, kFp8ContiguousNt, kFp8ContiguousNn, kBf16ContiguousNt, kBf16ContiguousNn)) {
        const ContiguousGroups groups{entries("grouped_layout"), use_psum_layout, to_optional(expected_m)};
        ops::gemm_with_cast(*contiguous, arguments, cast, context, groups);
    } else if (const auto* masked = find_call(name, kFp8MaskedNt, kBf16MaskedNt)) {
        ops::gemm_with_cast(*masked, arguments, cast, context,
                            MaskedGroups{entries("masked_m"), expected_m.value_or(0)});
    } else if (const auto* k_grouped = find_call(name, kFp8KGroupedNt, kFp8KGroupedTn, kBf16KGroupedTn)) {
        const std::vector<std::int64_t> lengths = to_vector(ks_cpu);
        const KGroups groups{entries("grouped_layout"), lengths, use_psum_layout, to_optional(padded)};
        ops::gemm_with_cast(*k_grouped, arguments, cast, context, groups);
    } else if (const auto* contraction = find_call(name, kEinsum, kFp8Einsum)) {
        run_with_cast(call, arguments, cast, {}, context,
                      [&](const GemmArguments& plain) { einsum(*contraction, expr, plain, use_cublaslt, context); });
    } else {
        refuse("gemm_with_cast", "call is '", printable(name),
               "', which is no GEMM. Pass a name such as 'fp8_gemm_nt'.");
    }
}

}  // namespace

GEMMSMITH_EXPORT(gemm_with_cast, gemm_with_cast)

}  // namespace gemmsmith::python
