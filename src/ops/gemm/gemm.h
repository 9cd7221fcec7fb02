// The GEMM calls, by family. ops/gemm/calls.h lists the members of each.
#pragma once

#include <array>
#include <optional>
#include <span>

#include "core/call_context.h"
#include "core/problems/gemm.h"
#include "core/tensor.h"
#include "ops/gemm/calls.h"

namespace gemmsmith::ops {

// The scales' granularities, as the caller gave them: `both`, or `a` with `b`, or none.
struct Recipe {
    std::optional<std::array<std::int64_t, 3>> both;  // (m, n, k)
    std::optional<std::array<std::int64_t, 2>> a;     // (m, k)
    std::optional<std::array<std::int64_t, 2>> b;     // (n, k)

    [[nodiscard]] bool is_given() const { return both || a || b; }
};

// Tensors are as the caller passed them, never transposed by a binding. What a call does not take must be absent.
struct GemmArguments {
    Tensor a;
    std::optional<Tensor> a_scales;
    Tensor b;
    std::optional<Tensor> b_scales;
    Tensor d;
    std::optional<Tensor> c;     // not with groups of rows
    std::optional<Tensor> bias;  // not with groups
    double alpha = 1;
    Recipe recipe;  // none means (1, 128, 128), but (1, 1, 128) for groups along K
    bool constant_weights = false;
};

struct ContiguousGroups {
    Tensor grouped_layout;
    bool use_psum_layout = false;
    std::optional<std::int64_t> expected_m_for_psum_layout;
};

struct MaskedGroups {
    Tensor masked_m;
    std::int64_t expected_m = 0;
};

struct KGroups {
    Tensor grouped_layout;
    std::span<const std::int64_t> ks_cpu;  // empty when the lengths are only on the device
    bool use_psum_layout = false;
    std::optional<bool> use_padded_sf_layout;  // the gaps have scales too; empty to go by the scales' size
};

// Each checks the arguments and touches no data. Empty when the output has no elements.
std::optional<GemmProblem> describe(const DenseCall& call, const GemmArguments& arguments);
std::optional<GemmProblem> describe(const ContiguousCall& call, const GemmArguments& arguments,
                                    const ContiguousGroups& groups);
std::optional<GemmProblem> describe(const MaskedCall& call, const GemmArguments& arguments, const MaskedGroups& groups);
std::optional<GemmProblem> describe(const KGroupedCall& call, const GemmArguments& arguments, const KGroups& groups);

// Each checks the arguments, then runs the GEMM on their device. Bad arguments throw Error before any write.
void gemm(const DenseCall& call, const GemmArguments& arguments, const CallContext& context);
void gemm(const ContiguousCall& call, const GemmArguments& arguments, const ContiguousGroups& groups,
          const CallContext& context);
void gemm(const MaskedCall& call, const GemmArguments& arguments, const MaskedGroups& groups,
          const CallContext& context);
void gemm(const KGroupedCall& call, const GemmArguments& arguments, const KGroups& groups, const CallContext& context);

}  // namespace gemmsmith::ops
