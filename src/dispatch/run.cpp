#include "dispatch/run.h"

#include <cstdio>

#include "backends/cpu/gemm.h"
#include "backends/generic/conversions.h"
#include "backends/sm90/widening.h"
#include "core/memo.h"
#include "cuda/workspace.h"
#include "dispatch/backends.h"
#include "dispatch/inspect.h"
#include "dispatch/verify/checked_run.h"
#include "launch/diagnostics.h"
#include "launch/fields.h"

namespace gemmsmith::dispatch {
namespace {

using generic::Conversions;
using launch::GpuCall;
using launch::Plan;

// What a backend's choice depends on.
struct ChoiceKey {
    launch::Request request;
    const Backend* backend;
    const Gpu* gpu;  // differs between devices, and between a device's green contexts

    bool operator==(const ChoiceKey&) const = default;
};

struct PlanKey : ChoiceKey {
    Conversions::Outline conversions;
    bool keeps_ue8m0;
    std::string kernel_name;  // as in Tuning

    bool operator==(const PlanKey&) const = default;
};

struct KeyHash {
    std::size_t operator()(const ChoiceKey& key) const {
        const launch::Request& request = key.request;
        return ((std::size_t{1000003} * request.m + request.n) * 1000003 + request.k) * 251 + request.sm_limit +
               request.expected_rows;
    }
};

struct LoadedPlan {
    Plan plan;
    std::vector<const launch::LoadedKernel*> kernels;  // one for each launch
    bool logs = false;                                 // its next run is printed
};

// Ranking the choices can take 100 us, and making a plan from one about 1 us. So many choices are kept, and few plans.
struct PlanCache {
    Memo<PlanKey, LoadedPlan, KeyHash, 256> plans;
    Memo<ChoiceKey, launch::Choice, KeyHash, 16384> choices;
    Memo<ChoiceKey, bool, KeyHash, 256> fuses;
};

// Each thread has its own, so a warm call takes no lock.
PlanCache& thread_cache() {
    thread_local PlanCache cache;
    return cache;
}

ChoiceKey choice_key(const GemmProblem& problem, const GpuCall& call) {
    const Gpu& gpu = launch::measured_gpu(call);
    return {launch::request_for(problem), backend_for(problem, cuda::instruction_set_of(call.device())), &gpu};
}

// Groups along K do not count, since each starts a new word of scales.
bool has_only_ue8m0(const GemmProblem& problem) {
    return problem.a.format.has_packed_scales() && problem.b.format.has_packed_scales() &&
           !groups_k(problem.groups.kind);
}

// Whether the GEMM's kernel will read its UE8M0 scales as they are packed.
bool reads_ue8m0(const GemmProblem& problem, const cuda::InstructionSet& instructions) {
    const Backend* backend = backend_for(Conversions(problem, nullptr, {.ue8m0 = true}).problem(), instructions);
    return backend == &sm90::kBackend || (backend == &sm100::kBackend && has_only_ue8m0(problem));
}

bool is_faster_widened(const GemmProblem& prepacked, const cuda::InstructionSet& instructions) {
    if (!prepacked.a.format.has_packed_scales()) {
        return false;
    }
    const Conversions plain(prepacked, nullptr, {.ue8m0 = true});
    return backend_for(plain.problem(), instructions) == &sm90::kBackend &&
           sm90::outruns_prepacked(launch::request_for(plain.problem()));
}

Conversions::Kept kept_by_gpu(const GemmProblem& problem, int device, bool may_widen) {
    if (!problem.a.format.has_packed_scales() && !problem.b.format.has_packed_scales()) [[likely]] {
        return {};
    }
    const cuda::InstructionSet instructions = cuda::instruction_set_of(device);
    if (problem.b.format.is_prepacked() && !(may_widen && is_faster_widened(problem, instructions))) {
        const Conversions::Kept kept{.ue8m0 = problem.a.format.has_mx_blocks(), .prepacked = true};
        if (backend_for(Conversions(problem, nullptr, kept).problem(), instructions) != nullptr) {
            return kept;
        }
    }
    return {.ue8m0 = reads_ue8m0(problem, instructions)};
}

jit::KernelSource renamed(jit::KernelSource source, const std::string& name) {
    source.text = concat("#define ", source.name, " ", name, "\n", source.text);
    source.name = name;
    return source;
}

std::string text_of(const Plan& plan, const ChoiceKey& key) {
    return plan_text(plan, key.backend->summary(plan, *key.gpu));
}

// Completes a backend's plan with the conversions, and loads its kernels.
LoadedPlan load(Plan plan, const PlanKey& key, const Conversions& conversions, int device) {
    conversions.add_to(plan, key.request, *key.gpu);
    std::vector<const launch::LoadedKernel*> kernels;
    for (const launch::Launch& step : plan.launches) {
        const bool is_renamed = &step == &plan.launches.back() && !key.kernel_name.empty();
        kernels.push_back(is_renamed ? &launch::loaded_kernel(renamed(step.source(), key.kernel_name), device)
                                     : step.load(device));
    }
    const bool logs = launch::is_logging() && launch::is_first_log_of(concat(device, key.request, text_of(plan, key)));
    return {std::move(plan), std::move(kernels), logs};
}

launch::Choice best_choice(const ChoiceKey& key) {
    const std::vector<launch::Choice> choices = key.backend->choices(key.request, *key.gpu);
    if (choices.empty()) {
        fail(ErrorKind::kInternal, "no plan runs ", key.request, ". Please report this.");
    }
    return choices.front();
}

LoadedPlan& cached_plan(const PlanKey& key, const Conversions& conversions, int device) {
    PlanCache& cache = thread_cache();
    if (LoadedPlan* found = cache.plans.find(key)) [[likely]] {
        return *found;
    }
    const launch::Choice* choice = cache.choices.find(key);
    if (choice == nullptr) {
        choice = &cache.choices.keep(key, best_choice(key));
    }
    return cache.plans.keep(key, load(key.backend->plan(*choice, key.request, *key.gpu), key, conversions, device));
}

void list_candidates(const ChoiceKey& key, launch::Tuning& tuning) {
    const auto& [request, backend, gpu] = key;
    const auto add = [&](const Plan& plan) {
        const launch::Summary summary = backend->summary(plan, *gpu);
        tuning.candidates.push_back(
            {launch::fields_text(request), summary.fields, plan.launches.back().source(), summary.estimate.total()});
    };
    if (!tuning.forced.empty()) {
        add(backend->forced_plan(tuning.forced, request, *gpu));
        return;
    }
    for (const launch::Choice& choice : backend->choices(request, *gpu)) {
        add(backend->plan(choice, request, *gpu));
    }
}

// The fields of the forced plan or else of the planner's, followed by the amendments, which override them.
std::string steered_fields(const ChoiceKey& key, const launch::Tuning& tuning) {
    const auto& [request, backend, gpu] = key;
    std::string fields = tuning.forced;
    if (fields.empty()) {
        fields = backend->summary(backend->plan(best_choice(key), request, *gpu), *gpu).fields;
    }
    for (const auto& [where, amendment] : tuning.amendments) {
        fields += concat(request).find(where) == std::string::npos ? "" : " " + amendment;
    }
    return fields;
}

// All that can fail on the host comes before the first launch.
void launch_plan(const LoadedPlan& loaded, const PlanKey& key, const GemmProblem& problem, const CallContext& context,
                 const GpuCall& call, std::byte* optional_workspace, std::ostream* log) {
    const Plan& plan = loaded.plan;
    const cuda::Workspace workspace(plan.workspace_bytes, call.device(), context);
    launch::Binding binding(workspace.data(), log);
    binding.optional_workspace = optional_workspace;
    const Conversions conversions(problem, workspace.data() + (plan.workspace_bytes - key.conversions.workspace_bytes),
                                  {key.keeps_ue8m0, key.request.b.is_prepacked()});
    conversions.bind(binding, key.request.pdl_trigger(key.gpu->sms));
    key.backend->bind(plan, conversions.problem(), binding);
    for (std::size_t index = 0; index < plan.launches.size(); ++index) {
        call.launch(*loaded.kernels[index], plan.launches[index].shape, binding.parameters(index));
    }
}

void run_plan(LoadedPlan& loaded, const PlanKey& key, const GemmProblem& problem, const CallContext& context,
              const GpuCall& call, std::byte* optional_workspace) {
    if (!std::exchange(loaded.logs, false)) [[likely]] {
        launch_plan(loaded, key, problem, context, call, optional_workspace, nullptr);
        return;
    }
    std::ostringstream log;
    log << "gemmsmith: " << problem.call << " " << key.request << " on " << problem.device << "\n"
        << text_of(loaded.plan, key) << "  cache     " << loaded.kernels.back()->cache_file << "\n";
    launch_plan(loaded, key, problem, context, call, optional_workspace, &log);
    std::fputs(log.str().c_str(), stderr);
}

// Returns false, with nothing launched, if the plan wants optional workspace and the caller's allocator gives none.
bool try_to_run(const GemmProblem& problem, const CallContext& context, const GpuCall& call,
                bool has_optional_workspace) {
    launch::Tuning& tuning = launch::thread_tuning();
    const Conversions::Kept kept = kept_by_gpu(problem, call.device(), has_optional_workspace);
    const Conversions conversions(problem, nullptr, kept);
    PlanKey key{choice_key(conversions.problem(), call), conversions.outline(), kept.ue8m0, tuning.kernel_name};
    key.request.has_optional_workspace = has_optional_workspace;
    if (key.backend == nullptr) {
        fail(ErrorKind::kInternal, "no kernel of this GPU runs ", key.request, ". Please report this.");
    }
    if (tuning.lists) [[unlikely]] {
        list_candidates(key, tuning);
    } else if (tuning.steers_plans()) [[unlikely]] {
        const Plan plan = key.backend->forced_plan(steered_fields(key, tuning), key.request, *key.gpu);
        LoadedPlan forced = load(plan, key, conversions, call.device());
        const cuda::Workspace optional(plan.optional_bytes, call.device(), context);
        run_plan(forced, key, problem, context, call, optional.data());
    } else {
        LoadedPlan& loaded = cached_plan(key, conversions, call.device());
        const cuda::Workspace optional(loaded.plan.optional_bytes, call.device(), context,
                                       cuda::Workspace::Need::kOptional);
        if (loaded.plan.optional_bytes > 0 && optional.data() == nullptr) {
            return false;
        }
        run_plan(loaded, key, problem, context, call, optional.data());
    }
    return true;
}

void run_on_its_device(const GemmProblem& problem, const CallContext& context) {
    if (problem.device.kind == Device::Kind::kCpu) {
        cpu::run_gemm(problem);
        return;
    }
    launch::on_gpu(problem.call, problem.device.ordinal, context.stream, [&](const GpuCall& call) {
        if (!try_to_run(problem, context, call, true) && !try_to_run(problem, context, call, false)) {
            fail(ErrorKind::kInternal, "every plan asks for optional workspace. Please report this.");
        }
    });
}

}  // namespace

void run(const GemmProblem& problem, const CallContext& context, std::span<const std::int64_t> ks_cpu) {
    if (const CheckLevel level = check_level(); level != CheckLevel::kNone && !launch::launches_nothing())
        [[unlikely]] {
        run_checked(problem, context, ks_cpu, level, run_on_its_device);
    } else {
        run_on_its_device(problem, context);
    }
}

bool fuses(const GemmProblem& problem, const CallContext& context) {
    if (problem.device.kind == Device::Kind::kCpu) {
        return false;
    }
    return launch::on_gpu(problem.call, problem.device.ordinal, context.stream, [&](const GpuCall& call) {
        const ChoiceKey key = choice_key(problem, call);
        if (key.backend == nullptr) {
            return false;
        }
        if (const std::optional<bool> forced = launch::thread_tuning().fusion_of(key.request)) [[unlikely]] {
            return *forced && !key.backend->choices(key.request, *key.gpu).empty();
        }
        const bool* known = thread_cache().fuses.find(key);
        return known != nullptr ? *known
                                : thread_cache().fuses.keep(key, key.backend->gains_by_fusing(key.request, *key.gpu));
    });
}

}  // namespace gemmsmith::dispatch
