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
    Recipe recipe;  // with none, the blocks follow from the scales' dtypes (args/recipe.h)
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

// The columns of one head of d, as the caller gave them.
struct HeadSplits {
    std::int64_t left = 0;
    std::int64_t mid = 0;
    std::int64_t right = 0;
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
void gemm_skipping_head_mid(const GemmArguments& arguments, const HeadSplits& splits, const CallContext& context);

// The GEMMs behind grouped_mm, whose groups start at any row, whatever the alignment setting says.
// a is [M, K] and b is [G, N, K]. `ends` has each group's end row, and rows of d past the last get zeros.
void multiply_row_groups(const GemmArguments& arguments, const Tensor& ends, const CallContext& context);
// a is [K, M], b is [K, N] and d is [G, M, N]. `padded_lengths` is as quantize_groups() writes it.
void multiply_padded_groups(const GemmArguments& arguments, const Tensor& padded_lengths, const CallContext& context);

}  // namespace gemmsmith::ops
