#include "backends/portable/backend.h"

#include "backends/portable/indexer.h"
#include "backends/portable/plan.h"
#include "backends/portable/source.h"
#include "launch/fields.h"

namespace gemmsmith::portable {
namespace {

using launch::Request;

class PortableBackend final : public Backend {
public:
    bool runs_on(const cuda::InstructionSet& /*instructions*/) const override { return true; }

    std::string name(const cuda::InstructionSet& instructions) const override {
        return concat("portable-sm", instructions.generation);
    }

    // As a fallback it gets the MX indexer, and the GEMMs with unusual scales, which servers do not use.
    std::vector<jit::KernelSource> kernels(const Catalogue& catalogue) const override {
        const auto [instructions, serving_only, is_fallback] = catalogue;
        std::vector<jit::KernelSource> sources = indexer_kernels(instructions.generation, serving_only, is_fallback);
        if (!serving_only) {
            sources.push_back(source_of(generic::KTableConfig{}));
        }
        for (const PortableConfig& config : gemm_kernels(serving_only)) {
            if (!is_fallback || (config.scaled() && !serving_only)) {
                sources.push_back(source_of(config));
            }
        }
        return sources;
    }

    bool supports(const GemmProblem& problem) const override { return !problem.has_fusion(); }

    std::vector<launch::Choice> choices(const Request& request, const Gpu& gpu) const override {
        return launch::choices_of(ranked_plans(request, gpu));
    }

    launch::Plan plan(const launch::Choice& choice, const Request& request, const Gpu& gpu) const override {
        return generic::plan_of(plan_with(choice.as<Choice>(), request, gpu).value(), generic::KTableConfig{});
    }

    launch::Plan forced_plan(std::string_view fields, const Request& request, const Gpu& gpu) const override {
        Choice choice;
        launch::read_fields(fields, choice.tiling, choice);
        if (!plan_with(choice, request, gpu)) {
            launch::refuse_fields(fields, request);
        }
        return plan(launch::Choice(choice), request, gpu);
    }

    launch::Summary summary(const launch::Plan& plan, const Gpu& gpu) const override {
        const auto& gemm = std::any_cast<const GemmPlan&>(plan.details);
        const Choice& choice = gemm.choice;
        return {.tile = concat("portable ", choice.tiling.m, "x", choice.tiling.n),
                .split_k = choice.tiling.slices,
                .fields = launch::fields_text(choice.tiling, choice),
                .schedule = gemm.schedule,
                .stages = choice.stages,
                .estimate = estimate(gemm, gpu)};
    }

    void bind(const launch::Plan& plan, const GemmProblem& problem, launch::Binding& binding) const override {
        portable::bind(std::any_cast<const GemmPlan&>(plan.details), problem, binding);
    }

    bool supports(const IndexerProblem& /*problem*/) const override { return true; }

    void run(const IndexerProblem& problem, const launch::GpuCall& call) const override { run_indexer(problem, call); }
};

constexpr PortableBackend kInstance;

}  // namespace

constinit const Backend& kBackend = kInstance;

}  // namespace gemmsmith::portable
