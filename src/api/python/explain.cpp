// `gemmsmith explain`. A call is described with tensors that have no memory, so it passes the checks of a real one.
#include <tvm/ffi/any.h>
#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/map.h>
#include <tvm/ffi/string.h>

#include <limits>
#include <string>

#include "api/python/export.h"
#include "dispatch/inspect.h"
#include "kernels/common/arithmetic.h"
#include "kernels/common/ue8m0.h"
#include "ops/gemm/gemm.h"

namespace gemmsmith::python {
namespace {

using Record = tvm::ffi::Map<tvm::ffi::String, tvm::ffi::Any>;
using Sizes = std::vector<std::int64_t>;

constexpr std::uintptr_t kInputAddress = std::uintptr_t{1} << 20;
constexpr std::uintptr_t kOutputAddress = std::uintptr_t{1} << 62;

// A size that saturates is refused by the call's checks, as the true one would be.
std::int64_t saturating_product(std::int64_t left, std::int64_t right) {
    std::int64_t product = 0;
    return __builtin_mul_overflow(left, right, &product) ? std::numeric_limits<std::int64_t>::max() : product;
}

Tensor packed(DType dtype, const Sizes& shape, std::uintptr_t address = kInputAddress) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): it is compared, and never read
    Tensor tensor{.data = reinterpret_cast<void*>(address), .dtype = dtype, .rank = static_cast<int>(shape.size())};
    std::int64_t stride = 1;
    for (int dimension = tensor.rank - 1; dimension >= 0; --dimension) {
        tensor.shape.at(dimension) = shape[dimension];
        tensor.strides.at(dimension) = stride;
        stride = saturating_product(stride, shape[dimension]);
    }
    return tensor;
}

// For operands whose last two dimensions are rows and K. A weight gradient has scales for each row of b, and adds to d.
ops::GemmArguments arguments_for(bool fp8, bool gradient, const Sizes& a, const Sizes& b, const Sizes& d) {
    const auto scales = [](Sizes shape, int rows_per_scale) {
        shape.back() = ceil_div(shape.back(), kScaleBlock);
        shape[shape.size() - 2] = ceil_div(shape[shape.size() - 2], rows_per_scale);
        return packed(DType::kFP32, shape);
    };
    const DType input = fp8 ? DType::kE4M3 : DType::kBF16;
    ops::GemmArguments arguments{.a = packed(input, a),
                                 .b = packed(input, b),
                                 .d = packed(gradient ? DType::kFP32 : DType::kBF16, d, kOutputAddress)};
    if (gradient) {
        arguments.c = arguments.d;
    }
    if (fp8) {
        const int b_rows = gradient ? 1 : kScaleBlock;
        arguments.a_scales = scales(a, 1);
        arguments.b_scales = scales(b, b_rows);
        arguments.recipe.both = {1, b_rows, kScaleBlock};
    }
    return arguments;
}

// The same call with b in MXFP4, and its scales packed.
ops::GemmArguments with_fp4_weights(ops::GemmArguments arguments) {
    Sizes shape(arguments.b.shape.begin(), arguments.b.shape.begin() + arguments.b.rank);
    const std::int64_t k = shape.back();
    shape.back() = k / 2;
    arguments.b = packed(DType::kE2M1, shape);
    shape.back() = ceil_div(k, kScalesPerWord * kMxScaleBlock);
    arguments.b_scales = packed(DType::kInt32, shape);
    arguments.recipe = {.a = {{1, kScaleBlock}}, .b = {{1, kMxScaleBlock}}};
    return arguments;
}

// Every group's length is a multiple of kScaleBlock.
std::optional<GemmProblem> k_grouped(bool fp8, std::int64_t m, std::int64_t n, std::int64_t k, std::int64_t groups) {
    ops::GemmArguments arguments = arguments_for(fp8, true, {m, k}, {n, k}, {groups, m, n});
    arguments.a = packed(arguments.a.dtype, fp8 ? Sizes{saturating_product(m, k)} : Sizes{k, m});
    arguments.b = packed(arguments.b.dtype, fp8 ? Sizes{saturating_product(n, k)} : Sizes{k, n});
    std::optional<GemmProblem> problem = ops::describe(fp8 ? ops::kFp8KGroupedNt : ops::kBf16KGroupedTn, arguments,
                                                       {.grouped_layout = packed(DType::kInt32, {groups})});
    if (problem) {
        problem->groups.lengths_fit_16 = true;
    }
    return problem;
}

std::optional<GemmProblem> describe(std::string_view family, bool fp8, bool fp4, std::int64_t m, std::int64_t n,
                                    std::int64_t k, std::int64_t groups, std::int64_t expected_m) {
    const auto arguments = [&](const Sizes& a, const Sizes& b, const Sizes& d) {
        const ops::GemmArguments plain = arguments_for(fp8, family == "wgrad", a, b, d);
        return fp4 ? with_fp4_weights(plain) : plain;
    };
    if (family == "dense" || family == "wgrad") {
        return ops::describe(fp8 ? ops::kFp8GemmNt : ops::kBf16GemmNt, arguments({m, k}, {n, k}, {m, n}));
    }
    if (family == "contiguous") {
        return ops::describe(fp8 ? ops::kFp8ContiguousNt : ops::kBf16ContiguousNt,
                             arguments({m, k}, {groups, n, k}, {m, n}), {.grouped_layout = packed(DType::kInt32, {m})});
    }
    if (family == "masked") {
        return ops::describe(fp8 ? ops::kFp8MaskedNt : ops::kBf16MaskedNt,
                             arguments({groups, m, k}, {groups, n, k}, {groups, m, n}),
                             {.masked_m = packed(DType::kInt32, {groups}), .expected_m = expected_m});
    }
    if (family != "k-grouped") {
        fail(ErrorKind::kInvalidArgument, "explain: there is no family of calls named '", family, "'.");
    }
    return k_grouped(fp8, m, n, k, groups);
}

Record explain(const std::string& family, bool fp8, bool fp4, std::int64_t m, std::int64_t n, std::int64_t k,
               std::int64_t groups, std::int64_t expected_m, const std::string& gpu) {
    const std::optional<GemmProblem> problem = describe(family, fp8, fp4, m, n, k, groups, expected_m);
    if (!problem) {
        fail(ErrorKind::kInvalidArgument, "explain: the output is empty, so there is no plan. Pass positive sizes.");
    }
    const dispatch::Explanation explanation = dispatch::explain(*problem, gpu);
    tvm::ffi::Array<Record> parts;
    for (const dispatch::Explanation::Part& part : explanation.parts) {
        parts.push_back({{"name", part.name}, {"time_us", part.time_us}});
    }
    tvm::ffi::Array<Record> ranking;
    for (const dispatch::Explanation::Contender& plan : explanation.ranking) {
        ranking.push_back({{"headline", plan.headline}, {"time_us", plan.time_us}, {"limit", plan.limit}});
    }
    return {{"request", explanation.request},
            {"gpu", tvm::ffi::Bytes(explanation.gpu)},
            {"plan", explanation.plan},
            {"plans", explanation.plans},
            {"parts", parts},
            {"ranking", ranking}};
}

}  // namespace

GEMMSMITH_EXPORT(explain, explain)

}  // namespace gemmsmith::python
