#include "launch/request.h"

#include "core/settings.h"

namespace gemmsmith::plan {
namespace {

bool fits_tma(std::int64_t stride, DType type) {
    const std::int64_t bytes = stride * bytes_of(type);
    return bytes > 0 && bytes % 16 == 0 && bytes < (std::int64_t{1} << 40);
}

// The copy engine needs contiguous rows that start on 16-byte boundaries.
bool addressable(const Matrix& matrix, std::int64_t groups, std::int64_t rows, std::int64_t columns) {
    return reinterpret_cast<std::uintptr_t>(matrix.data) % 16 == 0 && (columns == 1 || matrix.column_stride == 1) &&
           (rows == 1 || (matrix.row_stride >= columns && fits_tma(matrix.row_stride, matrix.dtype))) &&
           (groups == 1 || matrix.group_stride == 0 || fits_tma(matrix.group_stride, matrix.dtype));
}

// Whether each group along K is known to start on a 16-byte boundary of a row.
bool k_groups_start_aligned(const Groups& groups) {
    return groups.kind == Grouping::kKEnds ? groups.alignment % 16 == 0 : groups.lengths_fit_16;
}

Access access_to(const Matrix& values, std::int64_t groups, std::int64_t rows, bool tiles_start_aligned,
                 const GemmProblem& problem) {
    if (problem.k == 0 || values.dtype == DType::kE2M1) {
        return Access::kDirect;
    }
    const bool starts_aligned = !groups_k(problem.groups.kind) || k_groups_start_aligned(problem.groups);
    if (problem.groups.packed) {
        return starts_aligned && addressable(values, 1, 1, 1) ? Access::kDirect : Access::kRepack;
    }
    if (starts_aligned && addressable(values, groups, rows, problem.k)) {
        return Access::kDirect;
    }
    if (rows == 1 || values.row_stride != 1 || values.column_stride == 1) {
        return Access::kRepack;
    }
    // A box must start on a 16-byte boundary too, which a group that starts at any row does not.
    const bool readable =
        bytes_of(values.dtype) == 2 && tiles_start_aligned && addressable(transposed(values), groups, problem.k, rows);
    return readable ? Access::kTransposed : Access::kRepackTransposed;
}

// Rows must also end on a 16-byte boundary, since a vector is stored whole or not at all. No slab may span a gap.
bool takes_vectors(const GemmProblem& problem) {
    const int bytes = bytes_of(problem.d.dtype);
    const ColumnGaps& gaps = problem.gaps;
    const bool gaps_fit = gaps.mid == 0 || (gaps.left % kGapColumns == 0 && gaps.right % kGapColumns == 0 &&
                                            gaps.mid % (16 / bytes) == 0);
    return addressable(problem.d, d_matrices(problem.groups.kind, problem.groups.count), problem.m, problem.n) &&
           problem.n * bytes % 16 == 0 && gaps_fit;
}

// With no K there is nothing to sum or to mirror.
Grouping grouping_of(const GemmProblem& problem) {
    const Grouping kind = problem.groups.kind;
    if (problem.k > 0 || !stacks_operands(kind)) {
        return kind;
    }
    return is_batch(kind) ? Grouping::kBatch : Grouping::kNone;
}

Schedule schedule_of(Grouping kind) {
    switch (kind) {
        case Grouping::kNone:
            return Schedule::kDense;
        case Grouping::kBatch:
            return Schedule::kBatch;
        case Grouping::kSymmetric:
            return Schedule::kSymmetric;
        case Grouping::kSummed:
            return Schedule::kSummed;
        default:
            return groups_k(kind) ? Schedule::kKGroups : Schedule::kRowGroups;
    }
}

int k_group_blocks(const GemmProblem& problem) {
    if (!groups_k(problem.groups.kind) || problem.k == 0) {
        return 0;
    }
    const bool scaled = problem.a.scales.data != nullptr;
    return static_cast<int>(scaled ? problem.groups.scale_blocks
                                   : ceil_div(problem.k, kScaleBlock) + problem.groups.count);
}

}  // namespace

// A 16-bit sum would be rounded twice.
bool accumulates_in_place(const GemmProblem& problem) {
    return problem.c.data == problem.d.data && problem.beta == 1 && problem.d.dtype == DType::kFP32 &&
           takes_vectors(problem);
}

GemmConfig Request::config(const Tiling& tiling) const {
    return {.tiling = tiling,
            .a = a,
            .b = b,
            .d = d,
            .store = store,
            .schedule = schedule_of(grouping),
            .b_row_scales = b_row_scales && b != DType::kE2M1,
            .a_transposed = a_access == Access::kTransposed,
            .b_transposed = b_access == Access::kTransposed,
            .has_gaps = has_gaps,
            .b_packed_scales = b_packed_scales,
            .swiglu = swiglu};
}

Request request_for(const GemmProblem& problem) {
    const Groups& groups = problem.groups;
    const bool contiguous = groups.kind == Grouping::kRowIndices || groups.kind == Grouping::kRowEnds;
    const Grouping grouping = grouping_of(problem);
    const bool loads_c = problem.c.data != nullptr && !accumulates_in_place(problem);
    Request request{
        .m = static_cast<int>(problem.m),
        .n = static_cast<int>(problem.n),
        .k = static_cast<int>(problem.k),
        .d = problem.d.dtype,
        .a_access = access_to(problem.a.values, a_matrices(groups.kind, groups.count), problem.m, !contiguous, problem),
        .b_access = access_to(problem.b.values, b_matrices(groups.kind, groups.count), problem.n, true, problem),
        .store = takes_vectors(problem) && !loads_c ? Store::kVectors : Store::kElements,
        .has_gaps = problem.gaps.mid > 0,
        .grouping = grouping,
        .groups = grouping == Grouping::kNone ? 1 : static_cast<int>(groups.count),
        .alignment = static_cast<int>(groups.alignment),
        .expected_rows = clamp_to(groups.expected_rows, static_cast<int>(problem.m)),
        .k_group_blocks = k_group_blocks(problem),
        .deterministic = settings.deterministic,
        .constant_weights = problem.constant_weights,
        .constant_layout = groups.constant_layout,
        .pdl = settings.pdl,
        .sm_limit = settings.sm_limit,
        .tile_multiple_m = settings.tile_multiple_m,
        .tile_multiple_n = settings.tile_multiple_n};
    if (problem.k > 0) {
        request.a = problem.a.values.dtype;
        request.b = problem.b.values.dtype;
        request.b_row_scales = is_fp8(request.a) && problem.b.rows_per_scale == 1;
        request.a_scale_k = problem.a.k_per_scale;
        request.b_scale_k = problem.b.k_per_scale;
        request.b_packed_scales = problem.b.scales.dtype == DType::kInt32;
    }
    return request;
}

}  // namespace gemmsmith::plan
