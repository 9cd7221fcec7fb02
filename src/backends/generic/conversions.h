// Converts the FP4 values and UE8M0 scales that no GEMM kernel reads as they are (see Operand), without changing a
// value. The conversions are the first launches of a plan, and write into its workspace.
#pragma once

#include <array>
#include <optional>

#include "backends/generic/step_kernel.h"
#include "kernels/generic/scales/params.h"
#include "launch/plan.h"

namespace gemmsmith::generic {

class Conversions {
public:
    // All of the conversions that a plan depends on. It is empty for most GEMMs.
    struct Outline {
        std::array<i64, 6> useful_threads{};  // of each step, and 0 for one that is absent
        std::size_t workspace_bytes = 0;

        bool operator==(const Outline&) const = default;
    };

    // What only some backends read as it is.
    struct Kept {
        bool ue8m0;      // their kernels read such scales, which are then packed and never unpacked
        bool prepacked;  // such a b
    };

    // With no workspace, the converted matrices have null addresses, which is enough for planning.
    explicit Conversions(const GemmProblem& given, std::byte* workspace = nullptr, Kept kept = {});

    // The same GEMM, on the converted operands.
    [[nodiscard]] const GemmProblem& problem() const { return problem_; }
    [[nodiscard]] const Outline& outline() const { return outline_; }

    // Puts the launches before those of the backend, and their bytes after the backend's in the workspace.
    void add_to(launch::Plan& plan, const launch::Request& request, const Gpu& gpu) const;
    void bind(launch::Binding& binding, bool pdl_trigger) const;

private:
    Fp4Expansion expand_fp4(Operand& operand, i64 extent);
    WeightUnpacking unpack_b();
    ScaleCopy move_scales(Operand& operand, i64 extent, i64 source_columns, bool packs);
    u8* allocate(i64 matrix_bytes, int matrices);

    // Calls visit(index, step, purpose) for each step, in the order of the launches.
    template <typename Visit>
    void for_each_step(const Visit& visit) const;

    GemmProblem problem_;
    std::byte* workspace_;
    Outline outline_;
    std::optional<WeightUnpacking> b_unpacking_;
    std::optional<Fp4Expansion> a_values_;
    std::optional<Fp4Expansion> b_values_;
    std::optional<ScaleConversion> a_scale_bytes_;
    std::optional<ScaleConversion> b_scale_bytes_;
    std::optional<Unpacking> scale_words_;  // of both operands, in one launch
};

}  // namespace gemmsmith::generic
