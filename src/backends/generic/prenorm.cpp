#include "backends/generic/prenorm.h"

#include "backends/generic/prenorm_plan.h"
#include "core/error.h"
#include "core/settings.h"
#include "cuda/backend.h"
#include "cuda/device.h"
#include "launch/gpu_state.h"

namespace gemmsmith::engine {
namespace {

PrenormInput input_of(const Matrix& matrix, int rows) {
    const int bytes = bytes_of(matrix.dtype);
    const i64 row_stride = rows > 1 ? matrix.row_stride * bytes : 0;
    const bool aligned = reinterpret_cast<std::uintptr_t>(matrix.data) % 16 == 0 && row_stride % 16 == 0;
    return {.data = static_cast<const u8*>(matrix.data),
            .row_stride = row_stride,
            .element_stride = matrix.column_stride * bytes,
            .rows = rows,
            .in_vectors = aligned && matrix.column_stride == 1};
}

PrenormParams parameters_of(const PrenormProblem& problem, const plan::PrenormPlan& plan) {
    return {.a = input_of(problem.a, problem.m),
            .b = input_of(problem.b, problem.n),
            .d = {.data = static_cast<float*>(problem.d.data),
                  .split_stride = problem.d.group_stride,
                  .row_stride = problem.d.row_stride},
            .squares = {.data = static_cast<float*>(problem.squares.data),
                        .split_stride = problem.squares.row_stride,
                        .row_stride = problem.squares.column_stride},
            .split_runs = {problem.k, problem.splits},
            .splits = static_cast<u32>(problem.splits),
            .tiles_across = static_cast<u32>(plan.tiles_across),
            .tiles = static_cast<u32>(plan.tiles),
            .clusters = static_cast<u32>(plan.clusters),
            .cluster = plan.cluster,
            .block_run = plan.steps * plan.config.depth(),
            .pdl_trigger = plan.pdl_trigger};
}

}  // namespace

void run_prenorm(const PrenormProblem& problem, const CallContext& context) try {
    const int device = problem.device.ordinal;
    const cuda::DeviceScope scope(device, context.stream);
    const plan::PrenormRequest request{.m = problem.m,
                                       .n = problem.n,
                                       .k = problem.k,
                                       .splits = problem.splits,
                                       .sm_limit = settings.sm_limit,
                                       .deterministic = settings.deterministic,
                                       .portable = cuda::backend_of(device).portable};
    const plan::PrenormPlan plan = plan::plan_prenorm(request, measured_gpu(scope));
    const PrenormParams parameters = parameters_of(problem, plan);
    const cuda::LaunchShape shape{.blocks = plan.clusters * plan.cluster,
                                  .threads = PrenormConfig::kThreads,
                                  .cluster = plan.cluster,
                                  .shared_bytes = plan.config.shared_bytes(),
                                  .dependent = settings.pdl};
    kernel_for(plan.config, device).kernel.launch(shape, &parameters, context.stream);
} catch (const Error& error) {
    fail(error.kind(), problem.call, ": ", error.what());
}

}  // namespace gemmsmith::engine
