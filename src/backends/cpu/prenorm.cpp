// tf32_hc_prenorm_gemm: for each split, a plain GEMM and a sum of squares.
#include "backends/cpu/float_formats.h"
#include "backends/cpu/gemm.h"
#include "backends/cpu/operations.h"
#include "core/settings.h"
#include "kernels/generic/prenorm/params.h"

namespace gemmsmith::cpu {
namespace {

Matrix advanced(Matrix matrix, std::int64_t elements) {
    matrix.data = static_cast<std::byte*>(matrix.data) + elements * bytes_of(matrix.dtype);
    return matrix;
}

void multiply(const PrenormProblem& problem, int split, Span k) {
    GemmProblem gemm{.call = problem.call,
                     .m = problem.m,
                     .n = problem.n,
                     .k = k.length,
                     .d = advanced(problem.d, split * problem.d.group_stride)};
    if (k.length > 0) {
        gemm.a = {.values = advanced(problem.a, k.first * problem.a.column_stride), .format = {DType::kBF16}};
        gemm.b = {.values = advanced(problem.b, k.first * problem.b.column_stride), .format = {DType::kFP32}};
    }
    compute(gemm);
}

void sum_squares(const PrenormProblem& problem, int split, Span k) {
    const auto* a = static_cast<const std::uint16_t*>(problem.a.data);
    float* squares = static_cast<float*>(problem.squares.data) + split * problem.squares.row_stride;
    for (int row = 0; row < problem.m; ++row) {
        double sum = 0;
        for (int column = k.first; column < k.first + k.length; ++column) {
            const double value = from_bf16(a[row * problem.a.row_stride + column * problem.a.column_stride]);
            sum += value * value;
        }
        squares[row * problem.squares.column_stride] = static_cast<float>(sum);
    }
}

}  // namespace

void run(const PrenormProblem& problem) {
    const SplitRuns runs(problem.k, problem.splits);
    for (int split = 0; split < problem.splits; ++split) {
        const Span k = runs.of(split);
        if (problem.n > 0) {
            multiply(problem, split, k);
        }
        sum_squares(problem, split, k);
    }
    ++counters.cpu_calls;
}

}  // namespace gemmsmith::cpu
