#include "dispatch/run.h"

#include "backends/cpu/gemm.h"
#include "core/settings.h"
#include "dispatch/gemm.h"
#include "dispatch/prepared_operands.h"
#include "dispatch/verify/checked_run.h"
#include "ops/settings.h"

namespace gemmsmith::ops {
namespace {

void run_on_its_device(const GemmProblem& problem, const CallContext& context) {
    if (problem.device.kind == Device::Kind::kCpu) {
        cpu::run_gemm(problem);
    } else {
        engine::run_gemm(problem, context);
    }
}

void run_prepared(const GemmProblem& problem, const CallContext& context, std::span<const std::int64_t> ks_cpu) {
    if (const CheckLevel level = check_level(); level != CheckLevel::kNone && !settings.compiles_only) [[unlikely]] {
        run_checked(problem, context, ks_cpu, level, run_on_its_device);
    } else {
        run_on_its_device(problem, context);
    }
}

}  // namespace

void run(const GemmProblem& problem, const CallContext& context, std::span<const std::int64_t> ks_cpu,
         std::int64_t k_group_words) {
    if (problem.k > 0 && (may_need_preparing(problem.a) || may_need_preparing(problem.b))) {
        const PreparedOperands prepared(problem, context, k_group_words);
        run_prepared(prepared.problem(), context, ks_cpu);
    } else {
        run_prepared(problem, context, ks_cpu);
    }
}

}  // namespace gemmsmith::ops
