#include "ops/gemm/cublaslt.h"

#include "dispatch/operations.h"
#include "ops/gemm/describe.h"

namespace gemmsmith::ops {
namespace {

void require_addressable(const GemmProblem& problem, const char* name, const Matrix& operand, std::int64_t rows) {
    if (!dispatch::cublaslt_can_address(operand, rows, problem.k)) {
        refuse(problem.call, name, " has stride ", operand.column_stride, " along K and ", operand.row_stride,
               " across it, but cuBLASLt needs one of them to be 1, and no overlap. Pass a contiguous copy.");
    }
}

}  // namespace

void cublaslt_gemm(const CublasLtCall& call, const GemmArguments& arguments, const CallContext& context) {
    const auto problem = describe_gemm(checked_tensors(call, arguments, {.a = 2, .b = 2, .d = 2}), arguments);
    if (!problem) {
        return;
    }
    if (problem->k > 0) {
        require_addressable(*problem, "a", problem->a.values, problem->m);
        require_addressable(*problem, "b", problem->b.values, problem->n);
    }
    dispatch::run_in_cublaslt(*problem, context);
}

}  // namespace gemmsmith::ops
