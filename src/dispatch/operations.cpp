#include "dispatch/operations.h"

#include <utility>

#include "backends/cpu/operations.h"
#include "backends/cublaslt/cublaslt.h"
#include "backends/generic/kernels.h"
#include "core/problems/nvfp4.h"
#include "dispatch/run.h"

namespace gemmsmith::dispatch {
namespace {

ScaleSpan transposed(ScaleSpan span) {
    if (span == ScaleSpan::kAlongRow) {
        return ScaleSpan::kAlongColumn;
    }
    return span == ScaleSpan::kAlongColumn ? ScaleSpan::kAlongRow : span;
}

// Both backends read fastest along the source's rows, so a column-major source is quantised as its transpose.
Quantization row_major(Quantization step) {
    const int bytes = bytes_of(step.config.type);
    const bool is_column_major = step.source.row_stride == bytes && step.source.column_stride > bytes;
    if (!is_column_major || step.config.swiglu || step.config.is_fp4() || step.packs_scales ||
        step.groups.padded_rows > 0) {
        return step;
    }
    step.config.plain = transposed(std::exchange(step.config.transposed, transposed(step.config.plain)));
    std::swap(step.plain, step.transposed);
    std::swap(step.rows, step.columns);
    for (MatrixView* view :
         {&step.source, &step.plain.codes, &step.plain.scales, &step.transposed.codes, &step.transposed.scales}) {
        std::swap(view->row_stride, view->column_stride);
    }
    return step;
}

void run_on_device(const char* call, Device device, const auto& step, const CallContext& context) {
    if (device.kind == Device::Kind::kCpu) {
        cpu::run(step);
    } else {
        launch::on_gpu(call, device.ordinal, context.stream,
                       [&](const launch::GpuCall& gpu) { generic::run(step, gpu); });
    }
}

}  // namespace

template <typename Step>
void run_step(const char* call, Device device, const Step& step, const CallContext& context) {
    if constexpr (std::is_same_v<Step, Quantization>) {
        run_on_device(call, device, row_major(step), context);
    } else {
        run_on_device(call, device, step, context);
    }
}

template void run_step(const char*, Device, const Quantization&, const CallContext&);
template void run_step(const char*, Device, const Dequantization&, const CallContext&);
template void run_step(const char*, Device, const TailClearing&, const CallContext&);
template void run_step(const char*, Device, const Fp8Cast&, const CallContext&);
template void run_step(const char*, Device, const StochasticRounding&, const CallContext&);
template void run_step(const char*, Device, const ScaleConversion&, const CallContext&);
template void run_step(const char*, Device, const GroupPacking&, const CallContext&);
template void run_step(const char*, Device, const Gather&, const CallContext&);
template void run_step(const char*, Device, const ScaleSpreading&, const CallContext&);
template void run_step(const char*, Device, const GatingStep&, const CallContext&);
template void run_step(const char*, Device, const Combination&, const CallContext&);
template void run_step(const char*, Device, const SlotSorting&, const CallContext&);
template void run_step(const char*, Device, const SlotQuantization&, const CallContext&);
template void run_step(const char*, Device, const SwigluBackward&, const CallContext&);

void run(const PrenormProblem& problem, const CallContext& context) {
    run_on_device(problem.call, problem.device, problem, context);
}

bool cublaslt_can_address(const Matrix& operand, std::int64_t rows, std::int64_t k) {
    return cublaslt::can_address(operand, rows, k);
}

void run_in_cublaslt(const GemmProblem& problem, const CallContext& context) {
    if (problem.device.kind != Device::Kind::kCpu) {
        cublaslt::run(problem, context);
        return;
    }
    if (problem.a.format == kNvfp4) {
        cpu::run_nvfp4_gemm(problem);
        return;
    }
    GemmProblem scaled = problem;
    float one = 1;  // everywhere but in cuBLASLt, FP8 operands have scales
    for (Operand* operand : {&scaled.a, &scaled.b}) {
        if (problem.k > 0 && is_fp8(operand->values.dtype)) {
            operand->scales = {.data = &one};
            operand->format = kFp8Rows.with_element(operand->values.dtype);
        }
    }
    run(scaled, context);
}

}  // namespace gemmsmith::dispatch
