#include "launch/request.h"

#include <array>
#include <ostream>

#include "core/settings.h"

namespace gemmsmith::launch {
namespace {

bool fits_tma(std::int64_t stride, DType type) {
    const std::int64_t bytes = stride * bytes_of(type);
    return bytes > 0 && bytes % 16 == 0 && bytes < (std::int64_t{1} << 40);
}

// TMA and cp.async need contiguous rows that start on 16-byte boundaries.
bool addressable(const Matrix& matrix, std::int64_t groups, std::int64_t rows, std::int64_t columns) {
    return reinterpret_cast<std::uintptr_t>(matrix.data) % 16 == 0 && (columns == 1 || matrix.column_stride == 1) &&
           (rows == 1 || (matrix.row_stride >= columns && fits_tma(matrix.row_stride, matrix.dtype))) &&
           (groups == 1 || matrix.group_stride == 0 || fits_tma(matrix.group_stride, matrix.dtype));
}

// Whether each group along K is known to start on a 16-byte boundary of a row.
bool k_groups_start_aligned(const Groups& groups) {
    return groups.kind == Grouping::kKEnds ? groups.alignment % 16 == 0 : groups.lengths_fit_16;
}

// FP4 that cannot be read in place has been expanded to FP8 by now.
Access access_to(const Operand& operand, std::int64_t groups, std::int64_t rows, bool tiles_start_aligned,
                 const GemmProblem& problem) {
    const Matrix& values = operand.values;
    if (problem.k == 0 || operand.format.is_fp4()) {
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
    // A TMA box must start on a 16-byte boundary too, and MN-major groups of rows can start anywhere.
    const bool readable =
        bytes_of(values.dtype) == 2 && tiles_start_aligned && addressable(transposed(values), groups, problem.k, rows);
    return readable ? Access::kTransposed : Access::kRepackTransposed;
}

// Rows of d must also end on a 16-byte boundary, since a vector is stored whole or not at all. No epilogue subtile may
// span a gap.
bool takes_vectors(const GemmProblem& problem) {
    const int bytes = bytes_of(problem.d.dtype);
    const ColumnGaps& gaps = problem.epilogue.gaps;
    const bool gaps_fit = gaps.mid == 0 || (gaps.left % kGapColumns == 0 && gaps.right % kGapColumns == 0 &&
                                            gaps.mid % (16 / bytes) == 0);
    return addressable(problem.d, d_matrices(problem.groups.kind, problem.groups.count), problem.m, problem.n) &&
           problem.n * bytes % 16 == 0 && gaps_fit;
}

Store store_of(const GemmProblem& problem) {
    const Matrix& c = problem.epilogue.c;
    if (problem.epilogue.swiglu) {
        return Store::kVectors;
    }
    if (!takes_vectors(problem)) {
        return Store::kElements;
    }
    if (c.data == nullptr || accumulates_in_place(problem)) {
        return Store::kVectors;
    }
    const bool is_dense = problem.groups.kind == Grouping::kNone && problem.k > 0;
    const bool has_vectors = bytes_of(c.dtype) == 2 && addressable(c, 1, problem.m, problem.n);
    return is_dense && has_vectors ? Store::kVectorsWithC : Store::kElements;
}

// With K = 0, a summed GEMM is a plain one, and a symmetric GEMM a plain batch.
Grouping grouping_of(const GemmProblem& problem) {
    const Grouping kind = problem.groups.kind;
    if (problem.k > 0 || !stacks_operands(kind)) {
        return kind;
    }
    return is_batch(kind) ? Grouping::kBatch : Grouping::kNone;
}

int k_group_blocks(const GemmProblem& problem) {
    if (!groups_k(problem.groups.kind) || problem.k == 0) {
        return 0;
    }
    return static_cast<int>(problem.a.format.has_scales() ? problem.groups.scale_blocks
                                                          : ceil_div(problem.k, kScaleBlock) + problem.groups.count);
}

constinit thread_local const Request* pinned_settings = nullptr;

void add_settings(Request& request) {
    const auto copy = [&](const auto& from) {
        request.deterministic = from.deterministic;
        request.pdl = from.pdl;
        request.sm_limit = from.sm_limit;
        request.tile_multiple_m = from.tile_multiple_m;
        request.tile_multiple_n = from.tile_multiple_n;
    };
    pinned_settings != nullptr ? copy(*pinned_settings) : copy(settings);
}

}  // namespace

PinnedSettings::PinnedSettings() : outer_(pinned_settings) {
    add_settings(values_);
    pinned_settings = &values_;
}

PinnedSettings::~PinnedSettings() {
    pinned_settings = outer_;
}

// Only for an FP32 d: a 16-bit result would be rounded once before c is added, and again after.
bool accumulates_in_place(const GemmProblem& problem) {
    return problem.epilogue.c.data == problem.d.data && problem.epilogue.beta == 1 && problem.d.dtype == DType::kFP32 &&
           takes_vectors(problem);
}

Request request_for(const GemmProblem& problem) {
    const Groups& groups = problem.groups;
    const bool contiguous = groups.kind == Grouping::kRowIndices || groups.kind == Grouping::kRowEnds;
    const Grouping grouping = grouping_of(problem);
    Request request{.m = static_cast<int>(problem.m),
                    .n = static_cast<int>(problem.n),
                    .k = static_cast<int>(problem.k),
                    .prologue = problem.prologue ? problem.prologue->kind() : PrologueKind::kNone,
                    .epilogue = problem.epilogue.config(problem.d.dtype),
                    .a_access = problem.prologue ? Access::kDirect
                                                 : access_to(problem.a, a_matrices(groups.kind, groups.count),
                                                             problem.m, !contiguous, problem),
                    .b_access = access_to(problem.b, b_matrices(groups.kind, groups.count), problem.n, true, problem),
                    .store = store_of(problem),
                    .grouping = grouping,
                    .groups = grouping == Grouping::kNone ? 1 : static_cast<int>(groups.count),
                    .alignment = static_cast<int>(groups.alignment),
                    .expected_rows = clamp_to(groups.expected_rows, static_cast<int>(problem.m)),
                    .k_group_blocks = k_group_blocks(problem),
                    .top_k = groups.slots != nullptr ? groups.slots->top_k : 0,
                    .expert_numbers = groups.slots != nullptr ? groups.slots->numbers : 0,
                    .constant_weights = problem.constant_weights,
                    .constant_layout = groups.constant_layout};
    add_settings(request);
    if (groups.row_sources && request.a_access == Access::kDirect) {
        request.a_access = Access::kGathered;
    }
    if (problem.k > 0) {
        request.a = problem.a.format;
        request.b = problem.b.format;
    }
    return request;
}

std::ostream& operator<<(std::ostream& out, const Request& request) {
    out << request.m << "x" << request.n << "x" << request.k << ", " << request.a << " x " << request.b << " -> "
        << request.epilogue;
    if (request.grouping != Grouping::kNone) {
        constexpr std::array kNames = {"",
                                       "contiguous groups",
                                       "psum groups",
                                       "masked groups",
                                       "K-groups",
                                       "psum K-groups",
                                       "products",
                                       "symmetric products",
                                       "summed products",
                                       "experts by slot",
                                       "experts by slot, summed"};
        out << ", " << request.groups << " " << kNames.at(static_cast<std::size_t>(request.grouping));
    }
    if (request.prologue != PrologueKind::kNone && !has_slots(request.grouping)) {
        out << (request.prologue == PrologueKind::kGate ? ", gating a" : ", quantising a");
    }
    if (request.epilogue.is_gated()) {
        out << ", gating d";
    }
    if (request.a_access == Access::kGathered) {
        out << ", gathering a";
    }
    if (request.expected_rows > 0) {
        out << " of about " << request.expected_rows << " rows";
    }
    if (request.sm_limit > 0) {
        out << ", at most " << request.sm_limit << " SMs";
    }
    return out;
}

}  // namespace gemmsmith::launch
