#include "dispatch/gemm.h"

#include <cstdio>

#include "backends/sm90/bind.h"
#include "backends/sm90/plan_text.h"
#include "core/error.h"
#include "core/memo.h"
#include "cuda/backend.h"
#include "cuda/device.h"
#include "cuda/workspace.h"
#include "launch/diagnostics.h"
#include "launch/gpu_state.h"
#include "launch/tuning.h"

namespace gemmsmith::engine {
namespace {

// What differs between the two families of kernels.
template <typename Plan>
struct Planner;

template <>
struct Planner<plan::Plan> {
    static constexpr auto kRanked = plan::ranked_plans;
    static constexpr auto kFromFields = plan::plan_from_fields;
    static constexpr plan::KTableConfig kKTable{.has_maps = true};
};

template <>
struct Planner<plan::PortablePlan> {
    static constexpr auto kRanked = plan::ranked_portable_plans;
    static constexpr auto kFromFields = plan::portable_plan_from_fields;
    static constexpr plan::KTableConfig kKTable{.has_maps = false};
};

// A plan with its kernels loaded.
template <typename Plan>
struct Prepared {
    Plan plan;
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
    const Gpu* gpu;  // differs between a device's green contexts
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

// Choosing can take 100 us, and making a plan from a choice about one. So many choices are kept, and few plans.
template <typename Plan>
struct Plans {
    Memo<Key, Prepared<Plan>, KeyHash, 256> prepared;
    Memo<Key, decltype(Plan::choice), KeyHash, 16384> choices;
};

// Each thread has its own plans, so a warm call takes no lock.
struct ThreadState {
    Plans<plan::Plan> hopper_plans;
    Plans<plan::PortablePlan> portable_plans;
    Tuning tuning;
};

ThreadState& thread_state() {
    thread_local ThreadState state;
    return state;
}

jit::KernelSource renamed(const plan::Kernel& config, const std::string& name) {
    jit::KernelSource source = plan::source_of(config);
    source.text = concat("#define ", source.name, " ", name, "\n", source.text);
    source.name = name;
    return source;
}

template <typename Plan>
Prepared<Plan> prepare(const Plan& plan, const Key& key) {
    return {.plan = plan,
            .gemm = key.kernel_name.empty() ? &kernel_for(plan.config, key.device)
                                            : &loaded_kernel(renamed(plan.config, key.kernel_name), key.device),
            .k_table = plan.k_table ? &kernel_for(Planner<Plan>::kKTable, key.device) : nullptr,
            .repack_a = plan.repack_a ? &kernel_for(plan.repack_a->config, key.device) : nullptr,
            .repack_b = plan.repack_b ? &kernel_for(plan.repack_b->config, key.device) : nullptr,
            .watchdog_ms = watchdog_ms(),
            .logs = is_logging() && is_first_log_of(concat(key.device, key.request, plan))};
}

template <typename Plan>
Prepared<Plan>& prepared_for(const Key& key, Plans<Plan>& plans) {
    if (Prepared<Plan>* found = plans.prepared.find(key)) [[likely]] {
        return *found;
    }
    const Gpu& gpu = *key.gpu;
    const auto* choice = plans.choices.find(key);
    if (choice == nullptr) {
        choice = &plans.choices.keep(key, Planner<Plan>::kRanked(key.request, gpu).front().choice);
    }
    return plans.prepared.keep(key, prepare(plan::plan_with(*choice, key.request, gpu).value(), key));
}

// All that can fail on the host comes before the first launch.
template <typename Plan>
void launch(const Prepared<Plan>& prepared, const GemmProblem& problem, const CallContext& context, std::ostream* log) {
    const Plan& plan = prepared.plan;
    const cuda::Workspace workspace(plan.workspace_bytes, problem.device.ordinal, context);
    auto parameters = engine::bind(plan, problem, workspace.data(), log);
    if constexpr (requires { parameters.gemm.watchdog_ms; }) {
        parameters.gemm.watchdog_ms = prepared.watchdog_ms;
    }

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

template <typename Plan>
void run(Prepared<Plan>& prepared, const Key& key, const GemmProblem& problem, const CallContext& context) {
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

template <typename Plan>
void list_candidates(const Key& key, Tuning& tuning) {
    const Gpu& gpu = *key.gpu;
    const std::vector<Plan> plans = tuning.forced.empty()
                                        ? Planner<Plan>::kRanked(key.request, gpu)
                                        : std::vector{Planner<Plan>::kFromFields(tuning.forced, key.request, gpu)};
    tuning.candidates.clear();
    for (const Plan& plan : plans) {
        const jit::KernelSource source = plan::source_of(plan.config);
        tuning.candidates.push_back(
            {plan::fields_of(key.request), plan::fields_of(plan.choice), source.name, source.text, plan.estimated_us});
    }
}

template <typename Plan>
void run_or_tune(Plans<Plan>& plans, Tuning& tuning, const Key& key, const GemmProblem& problem,
                 const CallContext& context) {
    if (tuning.lists) [[unlikely]] {
        list_candidates<Plan>(key, tuning);
    } else if (!tuning.forced.empty()) [[unlikely]] {
        Prepared<Plan> forced = prepare(Planner<Plan>::kFromFields(tuning.forced, key.request, *key.gpu), key);
        run(forced, key, problem, context);
    } else {
        run(prepared_for(key, plans), key, problem, context);
    }
}

}  // namespace

Tuning& thread_tuning() {
    return thread_state().tuning;
}

void run_gemm(const GemmProblem& problem, const CallContext& context) try {
    ThreadState& state = thread_state();
    const cuda::DeviceScope scope(problem.device.ordinal, context.stream);
    const Key key{plan::request_for(problem), scope.device(), &measured_gpu(scope), state.tuning.kernel_name};
    if (cuda::backend_of(key.device).portable || plan::needs_portable_gemm(problem)) {
        run_or_tune(state.portable_plans, state.tuning, key, problem, context);
    } else {
        run_or_tune(state.hopper_plans, state.tuning, key, problem, context);
    }
} catch (const Error& error) {
    fail(error.kind(), problem.call, ": ", error.what());
}

}  // namespace gemmsmith::engine
