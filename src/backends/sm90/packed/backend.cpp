#include "backends/sm90/packed/backend.h"

#include <cmath>

#include "backends/sm90/packed/cost_model.h"
#include "core/view_of.h"
#include "launch/fields.h"

namespace gemmsmith::sm90::packed {
namespace {

using launch::Request;

bool supports_slots(const GemmProblem& problem, const Prologue& prologue) {
    const Grouping grouping = problem.groups.kind;
    return has_slots(grouping) && problem.groups.slots->top_k <= kMostSlotsOfToken && problem.a.format == kFp8Rows &&
           prologue.kind() == (grouping == Grouping::kSlots ? PrologueKind::kQuantizeBF16 : PrologueKind::kGate) &&
           view_of(prologue.source).has_vectors;
}

// Gathering a was tried: on an H200 it gains 1.5% with 512 columns, and loses up to 12% with more.
bool supports_fusion(const GemmProblem& problem) {
    return !problem.groups.row_sources && problem.a.format == kFp8Rows && problem.n % kGatedColumns == 0;
}

launch::Plan plan_of(const GemmPlan& gemm) {
    return generic::plan_of(gemm, generic::KTableConfig{});
}

class PackedBackend final : public Backend {
public:
    bool runs_on(const cuda::InstructionSet& instructions) const override { return instructions.has_wgmma; }

    // To users it is a part of that backend.
    std::string name(const cuda::InstructionSet& /*instructions*/) const override { return "sm90"; }

    std::vector<jit::KernelSource> kernels(const Catalogue& catalogue) const override {
        std::vector<jit::KernelSource> sources;
        for (const Config& config : gemm_kernels(catalogue.serving_only)) {
            sources.push_back(source_of(config));
        }
        return sources;
    }

    bool supports(const GemmProblem& problem) const override {
        const Operand& b = problem.b;
        const Grouping grouping = problem.groups.kind;
        // One coordinate of the tensor maps chooses the group for both.
        const bool groups_match = (b.values.group_stride == 0) == (b.scales.group_stride == 0);
        if (!b.format.is_prepacked() || !groups_match || problem.k == 0 || problem.a.format.element != DType::kE4M3) {
            return false;
        }
        // The wide tiling multiplies alpha by a row's base first, and that product must be a normal number.
        if (const float alpha = std::abs(problem.epilogue.alpha); alpha != 0 && (alpha < 0x1p-80F || alpha > 0x1p80F)) {
            return false;
        }
        if (problem.prologue) {
            return supports_slots(problem, *problem.prologue);
        }
        return (grouping == Grouping::kNone || groups_rows(grouping)) && problem.epilogue.gaps.mid == 0 &&
               (problem.a.format.scale == ScaleType::kFP32 || problem.a.format.has_mx_blocks()) &&
               (!problem.has_fusion() || supports_fusion(problem));
    }

    std::vector<launch::Choice> choices(const Request& request, const Gpu& gpu) const override {
        return launch::choices_of(ranked_plans(request, gpu));
    }

    launch::Plan plan(const launch::Choice& choice, const Request& request, const Gpu& gpu) const override {
        return plan_of(plan_with(choice.as<Choice>(), request, gpu).value());
    }

    launch::Plan forced_plan(std::string_view fields, const Request& request, const Gpu& gpu) const override {
        Choice choice;
        launch::read_fields(fields, choice.tiling, choice);
        const std::optional<GemmPlan> gemm =
            has_tiling(choice.tiling, request) ? plan_with(choice, request, gpu) : std::nullopt;
        if (!gemm) {
            launch::refuse_fields(fields, request);
        }
        return plan_of(*gemm);
    }

    launch::Summary summary(const launch::Plan& plan, const Gpu& gpu) const override {
        const auto& gemm = std::any_cast<const GemmPlan&>(plan.details);
        const Choice& choice = gemm.choice;
        return {.tile = concat("prepacked ", gemm.schedule.tile_m, "x", choice.tiling.n()),
                .split_k = choice.split_k,
                .multicast = choice.tiling.paired_ctas() > 1 ? ", pairs share a" : "",
                .fields = launch::fields_text(choice.tiling, choice),
                .schedule = gemm.schedule,
                .stages = gemm.stages,
                .estimate = estimate(gemm, gpu)};
    }

    void bind(const launch::Plan& plan, const GemmProblem& problem, launch::Binding& binding) const override {
        packed::bind(std::any_cast<const GemmPlan&>(plan.details), problem, binding);
    }

    bool gains_by_fusing(const Request& request, const Gpu& gpu) const override {
        return packed::gains_by_fusing(request, gpu);
    }

    bool supports(const IndexerProblem& /*problem*/) const override { return false; }

    void run(const IndexerProblem& /*problem*/, const launch::GpuCall& /*call*/) const override {
        fail(ErrorKind::kInternal, "the backend for prepacked weights has no indexer. Please report this.");
    }
};

constexpr PackedBackend kInstance;

}  // namespace

constinit const Backend& kBackend = kInstance;

}  // namespace gemmsmith::sm90::packed
