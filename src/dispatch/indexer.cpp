#include "dispatch/indexer.h"

#include "backends/cpu/indexer.h"
#include "backends/sm90/indexer.h"
#include "core/settings.h"
#include "dispatch/verify/host_copy.h"
#include "dispatch/verify/indexer_bounds.h"
#include "dispatch/verify/indexer_result_check.h"
#include "launch/tuning.h"
#include "ops/settings.h"

namespace gemmsmith::ops {
namespace {

void run_on_its_device(const IndexerProblem& problem, const CallContext& context) {
    if (problem.device.kind == Device::Kind::kCpu) {
        cpu::run_indexer(problem);
    } else {
        engine::run_indexer(problem, context);
    }
}

}  // namespace

void run(const IndexerProblem& problem, const CallContext& context) {
    const CheckLevel level = check_level();
    const Reader reader(problem.call, problem.device, context.stream);
    // A call that only compiles, or only lists its plans, may be given anything and writes nothing.
    if (level == CheckLevel::kNone || settings.compiles_only || engine::thread_tuning().lists || !reader.can_read()) {
        run_on_its_device(problem, context);
        return;
    }
    const HostBounds bounds(problem, reader);
    require_valid_bounds(bounds.problem());
    run_on_its_device(problem, context);
    if (level == CheckLevel::kResults) {
        require_sampled_logits_match(bounds.problem(), reader);
    }
}

}  // namespace gemmsmith::ops
