#include "dispatch/indexer.h"

#include "backends/cpu/indexer.h"
#include "backends/generic/indexer.h"
#include "dispatch/backends.h"
#include "dispatch/verify/checked_run.h"

namespace gemmsmith::dispatch {
namespace {

void run_unchecked(const IndexerProblem& problem, const CallContext& context) {
    if (problem.device.kind == Device::Kind::kCpu) {
        cpu::run_indexer(problem);
        return;
    }
    launch::on_gpu(problem.call, problem.device.ordinal, context.stream, [&](const launch::GpuCall& call) {
        backend_for(problem, cuda::instruction_set_of(call.device()))->run(problem, call);
    });
}

}  // namespace

void run(const IndexerProblem& problem, const CallContext& context) {
    if (const CheckLevel level = check_level(); level != CheckLevel::kNone) [[unlikely]] {
        run_checked(problem, context, level, run_unchecked);
    } else {
        run_unchecked(problem, context);
    }
}

void run(const SparseMetadataProblem& problem, const CallContext& context) {
    if (check_level() != CheckLevel::kNone) [[unlikely]] {
        require_valid_blocks(problem, context);
    }
    if (problem.device.kind == Device::Kind::kCpu) {
        cpu::run(problem.step);
    } else {
        launch::on_gpu(problem.call, problem.device.ordinal, context.stream,
                       [&](const launch::GpuCall& call) { generic::run(problem.step, call); });
    }
}

}  // namespace gemmsmith::dispatch
