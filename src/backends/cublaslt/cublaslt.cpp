// cuBLASLt's matrices are column-major, so it sees our d transposed. We ask it for b * transpose(a), with b first.
#include "backends/cublaslt/cublaslt.h"

#include <algorithm>

#include "backends/cublaslt/matmul.h"
#include "core/error.h"
#include "cuda/stream.h"
#include "cuda/workspace.h"
#include "launch/launch.h"

namespace gemmsmith::cublaslt {
namespace {

api::DataType type_of(DType dtype) {
    switch (dtype) {
        case DType::kE4M3:
            return api::kE4M3;
        case DType::kE5M2:
            return api::kE5M2;
        case DType::kBF16:
            return api::kBfloat16;
        case DType::kFP16:
            return api::kFloat16;
        default:
            return api::kFloat32;
    }
}

Matrix transposed(Matrix matrix) {
    std::swap(matrix.row_stride, matrix.column_stride);
    return matrix;
}

bool is_row_major(const Matrix& matrix, std::int64_t rows, std::int64_t columns) {
    return (columns == 1 || matrix.column_stride == 1) && (rows == 1 || matrix.row_stride >= columns);
}

// Each row of a row-major matrix is one of cuBLASLt's columns.
Layout layout_of(const Matrix& row_major, std::int64_t rows, std::int64_t columns) {
    return {.type = type_of(row_major.dtype),
            .rows = columns,
            .columns = rows,
            .leading = rows == 1 ? columns : row_major.row_stride,
            .batch_stride = row_major.group_stride};
}

Layout operand_layout(const Matrix& operand, std::int64_t rows, std::int64_t k) {
    return is_row_major(operand, rows, k) ? layout_of(operand, rows, k) : layout_of(transposed(operand), k, rows);
}

const Matrix& addend_of(const GemmProblem& problem) {
    return problem.epilogue.c.data != nullptr ? problem.epilogue.c : problem.d;
}

Matmul matmul_of(const GemmProblem& problem) {
    return {.a = operand_layout(problem.b.values, problem.n, problem.k),
            .b = operand_layout(problem.a.values, problem.m, problem.k),
            .c = layout_of(addend_of(problem), problem.m, problem.n),
            .d = layout_of(problem.d, problem.m, problem.n),
            .transposes_a = is_row_major(problem.b.values, problem.n, problem.k),
            .transposes_b = !is_row_major(problem.a.values, problem.m, problem.k),
            .batches = static_cast<std::int32_t>(problem.groups.count)};
}

Values values_of(const GemmProblem& problem) {
    return {.a = problem.b.values.data,
            .b = problem.a.values.data,
            .c = addend_of(problem).data,
            .d = problem.d.data,
            .alpha = problem.epilogue.alpha,
            .beta = problem.epilogue.c.data != nullptr ? problem.epilogue.beta : 0};
}

[[noreturn]] void report_rejection(const GemmProblem& problem, const std::string& operands, const char* rules) {
    fail(ErrorKind::kInvalidArgument, "cuBLASLt has no algorithm on ", problem.device, " for ", operands, " and d in ",
         problem.d.dtype, ", with M = ", problem.m, ", N = ", problem.n, ", K = ", problem.k, " and these strides. ",
         rules);
}

void multiply(const GemmProblem& problem, const CallContext& context) {
    if (multiply(matmul_of(problem), values_of(problem), problem.device.ordinal, context)) [[likely]] {
        return;
    }
    const DType a = problem.a.values.dtype;
    report_rejection(problem, concat("a in ", a, ", b in ", problem.b.values.dtype),
                     is_fp8(a) ? "Pass operands that are contiguous along K and not both float8_e5m2, align every row "
                                 "to 16 bytes, and use a GPU of capability 8.9 or later."
                               : "Pass a d in the operands' dtype or in float32.");
}

// cuBLASLt does not promise to take K = 0. A column of zeros gives the same d, with c and beta applied as usual.
void multiply_zeros(GemmProblem problem, const CallContext& context) {
    if (launch::launches_nothing()) {
        return;
    }
    const auto bytes = static_cast<std::size_t>(std::max(problem.m, problem.n) * bytes_of(problem.d.dtype));
    const cuda::Workspace zeros(bytes, problem.device.ordinal, context);
    cuda::clear(zeros.data(), bytes, context.stream);
    problem.k = 1;
    problem.a.values = {.data = zeros.data(), .dtype = problem.d.dtype, .row_stride = 1, .column_stride = 1};
    problem.b.values = problem.a.values;
    multiply(problem, context);
}

void require_fp4_cores(Device device) {
    const Gpu& gpu = cuda::describe(device.ordinal);
    if (gpu.major < 10) {
        fail(ErrorKind::kUnavailable, device, " has compute capability ", gpu.major, '.', gpu.minor,
             ", but NVFP4 needs 10.0 or later. Use a Blackwell GPU, or tensors on the CPU.");
    }
}

void multiply(const Nvfp4Problem& problem, const CallContext& context) {
    for (const void* scales : {problem.a.scales, problem.b.scales}) {
        if (reinterpret_cast<std::uintptr_t>(scales) % 16 != 0) {
            fail(ErrorKind::kInvalidArgument, scales == problem.a.scales ? "a" : "b", "'s scales start at ", scales,
                 ", but cuBLASLt needs an address that is a multiple of 16. Pass an aligned copy.");
        }
    }
    GemmProblem packed = problem.product;
    packed.a.values = {.row_stride = packed.k, .column_stride = 1};
    packed.b.values = packed.a.values;
    Matmul matmul = matmul_of(packed);
    matmul.a.type = api::kE2M1;
    matmul.b.type = api::kE2M1;
    Values values = values_of(packed);
    values.a = problem.b.values;
    values.a_scales = problem.b.scales;
    values.b = problem.a.values;
    values.b_scales = problem.a.scales;
    if (!multiply(matmul, values, packed.device.ordinal, context)) {
        report_rejection(packed, "a and b in NVFP4", "Align every row of a, b, c and d to 16 bytes.");
    }
}

}  // namespace

bool can_address(const Matrix& operand, std::int64_t rows, std::int64_t k) {
    return is_row_major(operand, rows, k) || is_row_major(transposed(operand), k, rows);
}

void run(const GemmProblem& problem, const CallContext& context) {
    launch::on_gpu(problem.call, problem.device.ordinal, context.stream, [&](const launch::GpuCall& /*call*/) {
        problem.k == 0 ? multiply_zeros(problem, context) : multiply(problem, context);
    });
}

void run(const Nvfp4Problem& problem, const CallContext& context) {
    const GemmProblem& gemm = problem.product;
    launch::on_gpu(gemm.call, gemm.device.ordinal, context.stream, [&](const launch::GpuCall& /*call*/) {
        require_fp4_cores(gemm.device);
        gemm.k == 0 ? multiply_zeros(gemm, context) : multiply(problem, context);
    });
}

}  // namespace gemmsmith::cublaslt
