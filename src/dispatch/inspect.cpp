#include "dispatch/inspect.h"

#include <algorithm>

#include "backends/generic/conversions.h"
#include "backends/generic/kernels.h"
#include "backends/generic/preparation.h"
#include "dispatch/backends.h"
#include "launch/known_gpus.h"

namespace gemmsmith::dispatch {
namespace {

std::string headline_of(const launch::Summary& summary) {
    return concat(summary.tile, summary.split_k > 1 ? concat(", K split ", summary.split_k, " ways") : "",
                  summary.multicast);
}

// Those that a call would use now.
cuda::InstructionSet usable_instructions(int device) {
    cuda::InstructionSet instructions = cuda::instruction_set_of(device);
    instructions.has_tcgen05 = instructions.has_tcgen05 && launch::obstacle_to_tcgen05(device).empty();
    return instructions;
}

std::vector<Explanation::Part> parts_of(const launch::Estimate& estimate) {
    return {{estimate.fixed, "start-up"},
            {estimate.sm, "the busiest SM"},
            {estimate.latency, "one block's latency"},
            {estimate.memory, "memory"},
            {estimate.l2, "L2"},
            {estimate.power, "power"}};
}

}  // namespace

std::string plan_text(const launch::Plan& plan, const launch::Summary& summary) {
    const ScheduleShape& shape = summary.schedule;
    const launch::Launch& gemm = plan.launches.back();
    std::ostringstream out;
    out << "  plan      " << headline_of(summary) << "\n";
    for (const launch::Launch& step : plan.launches) {
        if (step.purpose != nullptr) {
            out << "  first     " << step.source().name << " " << step.purpose << "\n";
        }
    }
    out << "  kernel    " << gemm.source().name << "\n";
    if (shape.grouping == Grouping::kNone) {
        out << "  tiles     " << ceil_div(shape.m, shape.tile_m) << " x " << ceil_div(shape.n, shape.tile_n)
            << ", up to " << ceil_div(shape.cluster_tiles, shape.clusters) << " for a block, each "
            << ceil_div(shape.k_blocks, summary.split_k) << " steps of K\n";
    }
    if (shape.splits_tail) {
        out << "  last      a round that fills at most half the blocks has its tiles halved\n";
    }
    if (plan.optional_bytes > 0) {
        out << "  optional  " << plan.optional_bytes << " bytes for a tile counter, stream-K or BF16 copies\n";
    }
    out << "  stages    " << summary.stages << "\n"
        << "  launch    " << gemm.shape << "\n"
        << "  scratch   " << plan.workspace_bytes << " bytes\n";
    return out.str();
}

Explanation explain(const GemmProblem& problem, std::string_view gpu_name) {
    const bool is_here = gpu_name.empty() && cuda::device_count() > 0;
    const Gpu gpu = is_here ? launch::measured_gpu(cuda::DeviceScope(cuda::current_device()))
                            : launch::known_gpu(gpu_name.empty() ? "h100" : gpu_name);
    const cuda::InstructionSet instructions =
        is_here ? usable_instructions(cuda::current_device()) : cuda::instruction_set_for(cuda::target_for(gpu));
    const generic::Conversions conversions(problem);
    const launch::Request request = launch::request_for(conversions.problem());
    const Backend& backend = *backend_for(conversions.problem(), instructions);

    Explanation explanation{.request = concat(request), .gpu = gpu.name};
    std::vector<Explanation::Contender>& ranking = explanation.ranking;
    for (const launch::Choice& choice : backend.choices(request, gpu)) {
        launch::Plan plan = backend.plan(choice, request, gpu);
        const launch::Summary summary = backend.summary(plan, gpu);
        const std::vector<Explanation::Part> parts = parts_of(summary.estimate);
        if (++explanation.plans == 1) {
            conversions.add_to(plan, request, gpu);
            explanation.plan = plan_text(plan, summary);
            explanation.parts = parts;
        }
        const std::string headline = headline_of(summary);
        if (std::ranges::find(ranking, headline, &Explanation::Contender::headline) == ranking.end()) {
            ranking.push_back({headline, summary.estimate.total(), std::ranges::max(parts).name});
        }
    }
    return explanation;
}

std::vector<jit::KernelSource> kernel_sources(std::string_view target, bool serving_only) {
    launch::require_kernels_for(target);
    Catalogue catalogue{cuda::instruction_set_for(target), serving_only};
    std::vector<jit::KernelSource> sources = generic::kernel_sources(catalogue.instructions.has_wgmma);
    sources.push_back(launch::probe_source());
    for (const int bytes : {1, 2, 4}) {
        for (const bool transposes : {false, true}) {
            sources.push_back(source_of(RepackConfig{.element_bytes = bytes, .transposes = transposes}));
        }
    }
    const auto shared = std::ssize(sources);
    for (const Backend* backend : kBackends) {
        if (backend->runs_on(catalogue.instructions)) {
            const std::vector<jit::KernelSource> own = backend->kernels(catalogue);
            sources.insert(sources.begin() + shared, own.begin(), own.end());
            catalogue.is_fallback = backend != &sm100::kBackend;  // which may turn out not to be certified
        }
    }
    return sources;
}

std::string backend_name(int device) {
    const cuda::InstructionSet instructions = usable_instructions(device);
    const auto runs = [&](const Backend* backend) { return backend->runs_on(instructions); };
    return (*std::ranges::find_if(kBackends, runs))->name(instructions);
}

std::optional<int> current_gpu_sms() {
    return cuda::device_count() > 0 ? std::optional(cuda::describe(cuda::current_device()).sms) : std::nullopt;
}

}  // namespace gemmsmith::dispatch
