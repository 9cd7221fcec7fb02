#include "plan/request.h"

#include "core/settings.h"

namespace gemmsmith::plan {
namespace {

// The copy engine needs contiguous rows that start on 16-byte boundaries, less than 2^40 bytes apart.
bool addressable(const Matrix& matrix, std::int64_t rows, std::int64_t columns) {
    const std::int64_t row_bytes = matrix.row_stride * bytes_of(matrix.dtype);
    const bool rows_fit =
        rows == 1 || (row_bytes % 16 == 0 && matrix.row_stride >= columns && row_bytes < (std::int64_t{1} << 40));
    return reinterpret_cast<std::uintptr_t>(matrix.data) % 16 == 0 && rows_fit &&
           (columns == 1 || matrix.column_stride == 1);
}

Access access_to(const Matrix& values, std::int64_t rows, std::int64_t k) {
    if (k == 0 || addressable(values, rows, k)) {
        return Access::kDirect;
    }
    const bool columns_are_contiguous = rows > 1 && values.row_stride == 1 && values.column_stride != 1;
    return columns_are_contiguous ? Access::kRepackTransposed : Access::kRepack;
}

// Rows must also end on a 16-byte boundary, since a vector is stored whole or not at all.
bool takes_vectors(const GemmProblem& problem) {
    return addressable(problem.d, problem.m, problem.n) && problem.n * bytes_of(problem.d.dtype) % 16 == 0;
}

}  // namespace

// A 16-bit sum would be rounded twice.
bool accumulates_in_place(const GemmProblem& problem) {
    return problem.c.data == problem.d.data && problem.d.dtype == DType::kFP32 && takes_vectors(problem);
}

Request request_for(const GemmProblem& problem) {
    const bool loads_c = problem.c.data != nullptr && !accumulates_in_place(problem);
    Request request{.m = static_cast<int>(problem.m),
                    .n = static_cast<int>(problem.n),
                    .k = static_cast<int>(problem.k),
                    .d = problem.d.dtype,
                    .a_access = access_to(problem.a.values, problem.m, problem.k),
                    .b_access = access_to(problem.b.values, problem.n, problem.k),
                    .store = takes_vectors(problem) && !loads_c ? Store::kVectors : Store::kElements,
                    .constant_weights = problem.constant_weights,
                    .pdl = settings.pdl,
                    .sm_limit = settings.sm_limit,
                    .tile_multiple_m = settings.tile_multiple_m,
                    .tile_multiple_n = settings.tile_multiple_n};
    if (problem.k > 0) {
        request.a = problem.a.values.dtype;
        request.b = problem.b.values.dtype;
    }
    return request;
}

}  // namespace gemmsmith::plan
