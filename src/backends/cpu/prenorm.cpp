// tf32_hc_prenorm_gemm: for each split, a plain GEMM and a sum of squares.
#include "backends/cpu/float_formats.h"
#include "backends/cpu/gemm.h"
#include "backends/cpu/matrix_io.h"
#include "backends/cpu/operations.h"
#include "core/settings.h"
#include "kernels/generic/prenorm/params.h"

namespace gemmsmith::cpu {
namespace {

void multiply(const PrenormProblem& problem, int split, Span k) {
    GemmProblem gemm{
        .call = problem.call, .m = problem.m, .n = problem.n, .k = k.length, .d = shifted(problem.d, split, 0, 0)};
    if (k.length > 0) {
        gemm.a = {.values = shifted(problem.a, 0, 0, k.first), .format = {DType::kBF16}};
        gemm.b = {.values = shifted(problem.b, 0, 0, k.first), .format = {DType::kFP32}};
    }
    compute_ungated(gemm);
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
