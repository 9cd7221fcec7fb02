#include "dispatch/inspect.h"

#include <algorithm>
#include <iterator>

#include "backends/generic/moe_kernels.h"
#include "backends/generic/prenorm_plan.h"
#include "backends/generic/quantize_kernels.h"
#include "backends/generic/scale_kernels.h"
#include "backends/portable/plan.h"
#include "backends/sm90/catalogue.h"
#include "backends/sm90/cost_model.h"
#include "backends/sm90/indexer_plan.h"
#include "backends/sm90/plan_text.h"
#include "core/error.h"
#include "cuda/backend.h"
#include "cuda/device.h"
#include "launch/gpu_state.h"
#include "launch/known_gpus.h"

namespace gemmsmith::engine {
namespace {

Gpu gpu_named(std::string_view name) {
    if (!name.empty() || cuda::device_count() == 0) {
        return plan::known_gpu(name.empty() ? "h100" : name);
    }
    return measured_gpu(cuda::DeviceScope(cuda::current_device()));
}

std::vector<Explanation::Part> parts_of(const plan::Estimate& estimate) {
    using plan::Estimate;
    std::vector<Explanation::Part> parts;
    for (const auto part :
         {&Estimate::fixed, &Estimate::sm, &Estimate::latency, &Estimate::memory, &Estimate::l2, &Estimate::power}) {
        Estimate alone{};  // whose limit is this part's name
        alone.*part = 1;
        parts.push_back({std::string(alone.limit()), estimate.*part});
    }
    return parts;
}

template <typename Plan>
Explanation explanation_of(const std::vector<Plan>& plans, const Gpu& gpu) {
    Explanation explanation{.request = concat(plans.front().request),
                            .gpu = gpu.name,
                            .plan = concat(plans.front()),
                            .plans = std::ssize(plans),
                            .parts = parts_of(plan::estimate(plans.front(), gpu))};
    std::vector<Explanation::Contender>& ranking = explanation.ranking;
    for (const Plan& plan : plans) {
        const std::string headline = plan::headline_of(plan);
        if (std::ranges::find(ranking, headline, &Explanation::Contender::headline) == ranking.end()) {
            ranking.push_back({headline, plan.estimated_us, std::string(plan::estimate(plan, gpu).limit())});
        }
    }
    return explanation;
}

}  // namespace

Explanation explain(const GemmProblem& problem, std::string_view gpu_name) {
    const plan::Request request = plan::request_for(problem);
    const Gpu gpu = gpu_named(gpu_name);
    const bool is_here = gpu_name.empty() && cuda::device_count() > 0;
    const cuda::Backend backend =
        cuda::backend_for(is_here ? cuda::target_of(cuda::current_device()) : cuda::target_for(gpu));
    if (backend.portable || plan::needs_portable_gemm(problem)) {
        return explanation_of(plan::ranked_portable_plans(request, gpu), gpu);
    }
    return explanation_of(plan::ranked_plans(request, gpu), gpu);
}

std::vector<jit::KernelSource> kernel_sources(Catalogue catalogue, std::string_view target) {
    require_kernels_for(target);
    std::vector<jit::KernelSource> sources = plan::scale_kernel_sources();
    const auto add = [&](const std::vector<jit::KernelSource>& more) {
        std::ranges::copy(more, std::back_inserter(sources));
    };
    const cuda::Backend backend = cuda::backend_for(target);
    const bool serving_only = catalogue == Catalogue::kServing;
    add(plan::moe_kernel_sources());
    add(plan::quantize_sources());
    add(plan::prenorm_sources(backend.portable));
    add(plan::portable_indexer_sources(DType::kE2M1, backend.instructions, serving_only));
    if (backend.portable) {
        add(plan::portable_indexer_sources(DType::kE4M3, backend.instructions, serving_only));
        for (const plan::Kernel& kernel : plan::portable_catalogue(serving_only)) {
            sources.push_back(plan::source_of(kernel));
        }
        return sources;
    }
    for (const GemmConfig& config : plan::swiglu_catalogue()) {
        sources.push_back(plan::source_of(config));
    }
    for (const plan::Kernel& kernel :
         catalogue == Catalogue::kServing ? plan::serving_catalogue() : plan::whole_catalogue()) {
        sources.push_back(plan::source_of(kernel));
    }
    return sources;
}

}  // namespace gemmsmith::engine
