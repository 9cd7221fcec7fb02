#include "backends/sm100/backend.h"

#include <array>

#include "backends/sm100/plan.h"
#include "launch/entry_point.h"

namespace gemmsmith::sm100 {

// The kernel that writes the table of groups along K, with a tensor map for each operand of each group.
struct KTableConfig {
    bool operator==(const KTableConfig&) const = default;
};

jit::KernelSource source_of(const KTableConfig& /*config*/) {
    return launch::write_source({.name = "k_group_table",
                                 .header = "kernels/generic/repack/k_maps.cuh",
                                 .function = "write_k_table",
                                 .params = "KTableParams"});
}

jit::KernelSource source_of(const GemmConfig& config) {
    constexpr std::array kLoops = {"16bit_gemm", "fp8_gemm_promoted", "fp8_gemm_block_scaled", "fp8_gemm_mixed"};
    const Tiling& tiling = config.tiling;
    return launch::write_source({.name = concat("sm100_", kLoops.at(static_cast<std::size_t>(config.loop)), "_",
                                                tiling.m, "x", tiling.ctas * kTileColumns),
                                 .header = "kernels/sm100/gemm/gemm.cuh",
                                 .definitions = launch::define_config(config),
                                 .function = "sm100::gemm<kConfig>",
                                 .params = "sm100::GemmParams",
                                 .threads = config.threads(),
                                 .ctas_per_sm = 1,
                                 .has_dynamic_shared_memory = true,
                                 .entry_registers = tiling.moves_registers() ? config.entry_registers() : 0});
}

namespace {

using launch::Request;

// What TMA needs to pad FP4 as it loads it.
bool can_pad_fp4(const GemmProblem& problem) {
    const Matrix& b = problem.b.values;
    return problem.k % kScaleBlock == 0 && (reinterpret_cast<i64>(b.data) | b.row_stride | b.group_stride) % 32 == 0;
}

class Sm100Backend final : public Backend {
public:
    bool runs_on(const cuda::InstructionSet& instructions) const override { return instructions.has_tcgen05; }

    std::string name(const cuda::InstructionSet& /*instructions*/) const override { return "sm100"; }

    // All count as serving kernels, since certifying a GPU runs each.
    std::vector<jit::KernelSource> kernels(const Catalogue& /*catalogue*/) const override {
        std::vector<jit::KernelSource> sources = {source_of(KTableConfig{})};
        for (const GemmConfig& config : gemm_kernels()) {
            sources.push_back(source_of(config));
        }
        return sources;
    }

    bool supports(const GemmProblem& problem) const override {
        const Grouping grouping = problem.groups.kind;
        const bool has_schedule =
            grouping == Grouping::kNone || grouping == Grouping::kBatch || groups_rows(grouping) || groups_k(grouping);
        return has_schedule && problem.k > 0 && !problem.has_fusion() &&
               main_loop_for(problem.a.format, problem.b.format) &&
               (!problem.b.format.is_fp4() || can_pad_fp4(problem));
    }

    std::vector<launch::Choice> choices(const Request& request, const Gpu& gpu) const override {
        return launch::choices_of(ranked_plans(request, gpu));
    }

    launch::Plan plan(const launch::Choice& choice, const Request& request, const Gpu& gpu) const override {
        return generic::plan_of(plan_with(choice.as<Choice>(), request, gpu).value(), KTableConfig{});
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
        return {.tile = concat("sm100 ", choice.tiling.m, "x", kTileColumns),
                .split_k = choice.split_k,
                .multicast = choice.tiling.ctas == 2 ? ", in CTA pairs" : "",
                .fields = launch::fields_text(choice.tiling, choice),
                .schedule = gemm.schedule,
                .stages = gemm.config.stages(),
                .estimate = estimate(gemm, gpu)};
    }

    void bind(const launch::Plan& plan, const GemmProblem& problem, launch::Binding& binding) const override {
        sm100::bind(std::any_cast<const GemmPlan&>(plan.details), problem, binding);
    }

    bool supports(const IndexerProblem& /*problem*/) const override { return false; }

    void run(const IndexerProblem& /*problem*/, const launch::GpuCall& /*call*/) const override {
        fail(ErrorKind::kInternal, "the sm100 backend has no indexer. Please report this.");
    }
};

constexpr Sm100Backend kInstance;

}  // namespace

constinit const Backend& kBackend = kInstance;

}  // namespace gemmsmith::sm100
