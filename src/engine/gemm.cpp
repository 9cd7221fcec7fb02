#include "engine/gemm.h"

#include <cstdio>
#include <unordered_map>

#include "core/error.h"
#include "cuda/device.h"
#include "cuda/scratch.h"
#include "engine/bind.h"
#include "engine/diagnostics.h"
#include "engine/gpu_state.h"
#include "engine/tuning.h"
#include "plan/plan_text.h"

namespace gemmsmith::engine {
namespace {

// A plan with its kernels loaded.
struct Prepared {
    plan::Plan plan;
    const LoadedKernel* gemm = nullptr;
    const LoadedKernel* k_table = nullptr;
    const LoadedKernel* repack_a = nullptr;
    const LoadedKernel* repack_b = nullptr;
    int watchdog_ms = 0;
    bool logs = false;  // its next launch is printed
};

struct Key {
    plan::Request request;
    int device;
    std::string kernel_name;

    bool operator==(const Key&) const = default;
};

struct KeyHash {
    std::size_t operator()(const Key& key) const {
        const plan::Request& request = key.request;
        return ((std::size_t{1000003} * request.m + request.n) * 1000003 + request.k) * 251 + request.sm_limit +
               request.expected_rows;
    }
};

// Each thread has its own plans, so a warm call takes no lock.
struct ThreadState {
    static constexpr std::size_t kMaxPlans = 1 << 14;
    std::unordered_map<Key, Prepared, KeyHash> plans;
    Tuning tuning;
};

thread_local ThreadState thread_state;

jit::KernelSource renamed(const GemmConfig& config, const std::string& name) {
    jit::KernelSource source = plan::source_of(config);
    source.text = concat("#define ", source.name, " ", name, "\n", source.text);
    source.name = name;
    return source;
}

Prepared prepare(const plan::Plan& plan, const Key& key) {
    return {.plan = plan,
            .gemm = key.kernel_name.empty() ? &kernel_for(plan.config, key.device)
                                            : &loaded_kernel(renamed(plan.config, key.kernel_name), key.device),
            .k_table = plan.k_table ? &kernel_for(plan::KTableConfig{}, key.device) : nullptr,
            .repack_a = plan.repack_a ? &kernel_for(plan.repack_a->config, key.device) : nullptr,
            .repack_b = plan.repack_b ? &kernel_for(plan.repack_b->config, key.device) : nullptr,
            .watchdog_ms = watchdog_ms(),
            .logs = is_logging() && is_first_log_of(concat(key.device, key.request, plan))};
}

Prepared& prepared_for(const Key& key, ThreadState& state) {
    if (const auto found = state.plans.find(key); found != state.plans.end()) [[likely]] {
        return found->second;
    }
    const Prepared prepared = prepare(plan::ranked_plans(key.request, measured_gpu(key.device)).front(), key);
    if (state.plans.size() == ThreadState::kMaxPlans) {
        state.plans.clear();
    }
    return state.plans.emplace(key, prepared).first->second;
}

// All that can fail on the host comes before the first launch.
void launch(const Prepared& prepared, const GemmProblem& problem, const CallContext& context, std::ostream* log) {
    const plan::Plan& plan = prepared.plan;
    const cuda::Scratch scratch(plan.scratch_bytes, problem.device.ordinal, context);
    Parameters parameters = bind(plan, problem, scratch.data(), log);
    parameters.gemm.watchdog_ms = prepared.watchdog_ms;

    if (plan.k_table) {
        prepared.k_table->kernel.launch(*plan.k_table, &*parameters.k_table, context.stream);
    }
    if (plan.repack_a) {
        prepared.repack_a->kernel.launch(plan.repack_a->launch, &*parameters.repack_a, context.stream);
    }
    if (plan.repack_b) {
        prepared.repack_b->kernel.launch(plan.repack_b->launch, &*parameters.repack_b, context.stream);
    }
    prepared.gemm->kernel.launch(plan.launch, &parameters.gemm, context.stream);
}

void run(Prepared& prepared, const Key& key, const GemmProblem& problem, const CallContext& context) {
    if (!prepared.logs) [[likely]] {
        launch(prepared, problem, context, nullptr);
        return;
    }
    prepared.logs = false;
    std::ostringstream log;
    log << "gemmsmith: " << problem.call << " " << key.request << " on " << problem.device << "\n"
        << prepared.plan << "  cache     " << prepared.gemm->cache_file << "\n";
    launch(prepared, problem, context, &log);
    std::fputs(log.str().c_str(), stderr);
}

void list_candidates(const Key& key, Tuning& tuning) {
    const Gpu& gpu = measured_gpu(key.device);
    const std::vector<plan::Plan> plans = tuning.forced.empty()
                                              ? plan::ranked_plans(key.request, gpu)
                                              : std::vector{plan::plan_from_fields(tuning.forced, key.request, gpu)};
    tuning.candidates.clear();
    for (const plan::Plan& plan : plans) {
        const jit::KernelSource source = plan::source_of(plan.config);
        tuning.candidates.push_back(
            {plan::fields_of(key.request), plan::fields_of(plan.choice), source.name, source.text, plan.estimated_us});
    }
}

}  // namespace

Tuning& thread_tuning() {
    return thread_state.tuning;
}

void run_gemm(const GemmProblem& problem, const CallContext& context) try {
    ThreadState& state = thread_state;
    const Key key{plan::request_for(problem), problem.device.ordinal, state.tuning.kernel_name};
    const cuda::DeviceScope scope(key.device);
    if (state.tuning.lists) [[unlikely]] {
        list_candidates(key, state.tuning);
    } else if (!state.tuning.forced.empty()) [[unlikely]] {
        Prepared forced =
            prepare(plan::plan_from_fields(state.tuning.forced, key.request, measured_gpu(key.device)), key);
        run(forced, key, problem, context);
    } else {
        run(prepared_for(key, state), key, problem, context);
    }
} catch (const Error& error) {
    fail(error.kind(), problem.call, ": ", error.what());
}

}  // namespace gemmsmith::engine
