#include "backends/sm90/backend.h"

#include <algorithm>
#include <array>
#include <iterator>

#include "backends/sm90/cost_model.h"
#include "backends/sm90/indexer.h"
#include "backends/sm90/slot_plan.h"
#include "backends/sm90/source.h"
#include "backends/sm90/tilings.h"
#include "backends/sm90/widening.h"
#include "core/view_of.h"
#include "launch/diagnostics.h"
#include "launch/fields.h"

namespace gemmsmith::sm90 {
namespace {

using launch::Request;

// A scale for the whole of b is read like those of 128 x 128 blocks.
bool has_block_layout(const OperandFormat& b) {
    return b == kFp8Blocks ||
           b == OperandFormat{.scale = ScaleType::kFP32, .block_rows = kWholeExtent, .block_k = kWholeExtent};
}

bool supports_prologue(const GemmProblem& problem, const Prologue& prologue) {
    const Request request = launch::request_for(problem);
    const bool can_read = request.prologue != PrologueKind::kNone && view_of(prologue.source).has_vectors &&
                          request.k > 0 && request.k % kPrologueLaneElements == 0;
    const bool has_few_rows =
        has_slots(request.grouping) ? request.top_k <= kMostSlotsOfToken : request.m <= kPrologueTiling.m();
    return can_read && has_few_rows && (has_block_layout(request.b) || request.b == kFp8Channels) &&
           request.b_access == launch::Access::kDirect && !problem.epilogue.swiglu && !request.epilogue.has_gaps;
}

bool supports_gather(const GemmProblem& problem) {
    const Request request = launch::request_for(problem);
    const bool is_plain = request.epilogue == EpilogueConfig{} && request.store == Store::kVectors;
    return request.a_access == launch::Access::kGathered && request.a == kFp8Rows && request.k % kScaleBlock == 0 &&
           (has_block_layout(request.b) || request.b == kFp8Channels) && (is_plain || problem.epilogue.swiglu);
}

bool supports_gate(const GemmProblem& problem) {
    const Request request = launch::request_for(problem);
    const Matrix& b = problem.b.values;
    // One tensor map walks the interleaved runs of all the experts, so those must be evenly spaced.
    const bool has_even_runs = (problem.groups.count == 1 || b.group_stride == problem.n * b.row_stride) &&
                               problem.groups.count * problem.n <= kMaxExtent;
    return request.k > 0 && request.a == kFp8Rows && has_block_layout(request.b) &&
           request.b_access == launch::Access::kDirect && request.n % kSwigluTileColumns == 0 &&
           (request.epilogue.gate == Gate::kSwiglu || has_even_runs);
}

// Whether a kernel can read the scales as they are. Only with blocks of 32 is a packed word one block of K.
bool has_readable_scales(const OperandFormat& format) {
    return !format.has_shuffled_scales() && (!format.has_packed_scales() || format.has_mx_blocks());
}

// What it costs to leave the work of a gather, a prologue or a gated epilogue to a small kernel.
double small_kernel_us(const Request& request, const Gpu& gpu) {
    constexpr double kLaunchUs = 2;
    const double rows = std::min<double>(request.m, static_cast<double>(request.groups) * request.mean_rows());
    if (request.a_access == launch::Access::kGathered) {
        return 2 * rows * request.k / gpu.memory_bytes_per_us;  // to write and read; that kernel runs anyway
    }
    if (!request.epilogue.is_gated()) {
        return kLaunchUs / 2;  // the rest hides behind the GEMM's launch and its first loads
    }
    // It reads gate and up, and writes half as many FP8 values.
    return kLaunchUs + rows * request.n * (bytes_of(request.epilogue.d) + 0.5) / gpu.memory_bytes_per_us;
}

launch::Plan plan_of(GemmPlan gemm) {
    gemm.watchdog_ms = launch::watchdog_ms();
    launch::Plan plan = generic::plan_of(gemm, KTableConfig{});
    plan.optional_bytes = OptionalWorkspace(gemm).bytes;
    if (gemm.widening) {
        add_widening(plan, gemm);
    }
    return plan;
}

class Sm90Backend final : public Backend {
public:
    bool runs_on(const cuda::InstructionSet& instructions) const override { return instructions.has_wgmma; }

    std::string name(const cuda::InstructionSet& /*instructions*/) const override { return "sm90"; }

    std::vector<jit::KernelSource> kernels(const Catalogue& catalogue) const override {
        std::vector<jit::KernelSource> sources = indexer_kernels(catalogue.serving_only);
        if (!catalogue.serving_only) {
            sources.push_back(source_of(KTableConfig{}));
            std::ranges::move(widening_kernels(), std::back_inserter(sources));
        }
        for (const GemmConfig& config : gemm_kernels(catalogue.serving_only)) {
            sources.push_back(source_of(config));
        }
        return sources;
    }

    bool supports(const GemmProblem& problem) const override {
        const OperandFormat& a = problem.a.format;
        const OperandFormat& b = problem.b.format;
        if (problem.prologue) {
            return supports_prologue(problem, *problem.prologue);
        }
        if (problem.groups.row_sources) {
            return supports_gather(problem) && (!problem.epilogue.swiglu || supports_gate(problem));
        }
        if (problem.epilogue.swiglu) {
            return supports_gate(problem);
        }
        if (problem.k == 0 || !a.is_fp8()) {
            return true;
        }
        if (!has_readable_scales(a) || !has_readable_scales(b)) {
            return false;
        }
        if (!b.is_fp4() && !GemmConfig{.a = a, .b = b}.has_step_scales()) {
            return true;
        }
        const Grouping grouping = problem.groups.kind;
        const bool reads_b = b.is_fp4() ? b.has_row_scales() : b.element == DType::kE4M3;
        return a.element == DType::kE4M3 && reads_b && problem.epilogue.gaps.mid == 0 &&
               (grouping == Grouping::kNone || groups_rows(grouping));
    }

    std::vector<launch::Choice> choices(const Request& request, const Gpu& gpu) const override {
        return launch::choices_of(ranked_plans(request, gpu));
    }

    launch::Plan plan(const launch::Choice& choice, const Request& request, const Gpu& gpu) const override {
        return plan_of(plan_with(choice.as<Choice>(), request, gpu).value());
    }

    launch::Plan forced_plan(std::string_view fields, const Request& request, const Gpu& gpu) const override {
        return plan_of(plan_from_fields(fields, request, gpu));
    }

    launch::Summary summary(const launch::Plan& plan, const Gpu& gpu) const override {
        constexpr std::array kMulticast = {"", ", pairs share a", ", pairs share b", ", pairs share a or b"};
        const auto& gemm = std::any_cast<const GemmPlan&>(plan.details);
        const Choice& choice = gemm.choice;
        return {.tile = concat(choice.tiling.swap_ab() ? "skinny " : "wide ", choice.tiling.m(), "x", choice.tiling.n(),
                               choice.tiling.streams_k ? ", stream-K" : "", choice.widens ? ", in BF16" : ""),
                .split_k = choice.split_k,
                .multicast = kMulticast.at(static_cast<std::size_t>(choice.multicast)),
                .fields = launch::fields_text(choice.tiling, choice),
                .schedule = gemm.schedule,
                .stages = gemm.layout.buffering.stages,
                .estimate = estimate(gemm, gpu)};
    }

    void bind(const launch::Plan& plan, const GemmProblem& problem, launch::Binding& binding) const override {
        const auto& gemm = std::any_cast<const GemmPlan&>(plan.details);
        if (gemm.widening) {
            bind_widened(gemm, problem, binding);
        } else {
            sm90::bind(gemm, problem, binding);
        }
    }

    bool gains_by_fusing(const Request& request, const Gpu& gpu) const override {
        // A plain GEMM of interleaved weights needs a scale for each row of b, which is slower with any m.
        if (request.epilogue.gate == Gate::kInterleavedSwiglu) {
            return true;
        }
        const std::vector<GemmPlan> fused = ranked_plans(request, gpu);
        if (fused.empty()) {
            return false;
        }
        if (has_slots(request.grouping)) {
            return request.grouping == Grouping::kSummedSlots || slots_beat_sorting(fused.front(), gpu);
        }
        const bool gathers = request.a_access == launch::Access::kGathered;
        Request plain = request;
        plain.a_access = gathers ? launch::Access::kDirect : request.a_access;
        plain.prologue = PrologueKind::kNone;
        plain.epilogue.gate = gathers ? request.epilogue.gate : Gate::kNone;
        const GemmPlan unfused = ranked_plans(plain, gpu).front();
        // Swap-AB tiles read a's copy once for every 64 columns. The factor is from nine expert layers on an H200.
        if (gathers && unfused.choice.tiling.swap_ab()) {
            return fused.front().estimated_us <= unfused.estimated_us + 4 * small_kernel_us(request, gpu);
        }
        // On an H200, a gather that needs another tiling loses about 3% more than the estimates show.
        const double doubt = gathers && unfused.choice.tiling != fused.front().choice.tiling ? 1.03 : 1;
        return doubt * fused.front().estimated_us <= unfused.estimated_us + small_kernel_us(request, gpu);
    }

    bool supports(const IndexerProblem& problem) const override { return !problem.is_mx(); }

    void run(const IndexerProblem& problem, const launch::GpuCall& call) const override { run_indexer(problem, call); }
};

constexpr Sm90Backend kInstance;

}  // namespace

constinit const Backend& kBackend = kInstance;

}  // namespace gemmsmith::sm90
