#include "ops/gemm/cublaslt.h"

#include "backends/cublaslt/cublaslt.h"
#include "dispatch/run.h"
#include "ops/args/gemm_parts.h"

namespace gemmsmith::ops {
namespace {

void require_addressable(const GemmProblem& problem, const char* name, const Matrix& operand, std::int64_t rows) {
    if (!engine::cublaslt_can_address(operand, rows, problem.k)) {
        refuse(problem.call, name, " has stride ", operand.column_stride, " along K and ", operand.row_stride,
               " across it, but cuBLASLt needs one of them to be 1, and no overlap. Pass a contiguous copy.");
    }
}

void run_on_cpu(GemmProblem problem, const CallContext& context) {
    float one = 1;
    if (problem.k > 0 && is_fp8(problem.a.values.dtype)) {
        problem.a.scales = {.data = &one};
        problem.b.scales = {.data = &one};
    }
    run(problem, context);
}

void require_operand_types(const Argument& a, const Argument& b) {
    for (const Argument* operand : {&a, &b}) {
        operand->require_dtype({DType::kBF16, DType::kFP16, DType::kFP32, DType::kE4M3, DType::kE5M2});
    }
    const DType first = a.tensor().dtype;
    const DType second = b.tensor().dtype;
    if (first != second && !(is_fp8(first) && is_fp8(second))) {
        refuse(a.call(), "a has dtype ", first, ", but b has ", second, ". Convert them to one dtype.");
    }
}

}  // namespace

void run_in_cublaslt(const GemmProblem& problem, const CallContext& context) {
    if (problem.k > 0) {
        require_addressable(problem, "a", problem.a.values, problem.m);
        require_addressable(problem, "b", problem.b.values, problem.n);
    }
    if (problem.device.kind == Device::Kind::kCpu) {
        run_on_cpu(problem, context);
    } else {
        engine::run_in_cublaslt(problem, context);
    }
}

void cublaslt_gemm(const CublasLtCall& call, const CublasLtArguments& arguments, const CallContext& context) {
    const Argument a(call.name, "a", arguments.a, call.suffix == Suffix::kTN || call.suffix == Suffix::kTT);
    const Argument b(call.name, "b", arguments.b, call.suffix == Suffix::kNN || call.suffix == Suffix::kTN);
    const Argument d(call.name, "d", arguments.d);
    a.require_rank(2, a.transposed() ? "[K, M]" : "[M, K]");
    b.require_rank(2, b.transposed() ? "[K, N]" : "[N, K]");
    d.require_rank(2, "[M, N]");
    require_operand_types(a, b);
    d.require_dtype({DType::kBF16, DType::kFP16, DType::kFP32});
    b.require_device_of(a);
    d.require_device_of(a);
    const GemmTensors tensors{a, b, d};
    require_product(tensors);
    std::optional<GemmProblem> problem = checked_output(tensors, {.c = arguments.c}, a.columns());
    if (!problem) {
        return;
    }
    if (problem->k > 0) {
        problem->a.values = checked_input(a, d);
        problem->b.values = checked_input(b, d);
    }
    run_in_cublaslt(*problem, context);
}

}  // namespace gemmsmith::ops
