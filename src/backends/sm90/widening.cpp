#include "backends/sm90/widening.h"

#include <algorithm>

#include "backends/generic/gemm_params.h"
#include "backends/sm90/source.h"
#include "kernels/sm90/gemm/widen_params.h"
#include "launch/entry_point.h"
#include "launch/planning.h"

namespace gemmsmith::sm90 {
namespace {

using launch::Request;

struct WidenConfig {
    bool fp4;

    bool operator==(const WidenConfig&) const = default;
};

jit::KernelSource source_of(const WidenConfig& config) {
    return launch::write_source({.name = config.fp4 ? "widen_mxfp4_to_bf16" : "widen_mxfp8_to_bf16",
                                 .header = "kernels/sm90/gemm/widen.cuh",
                                 .function = concat("sm90::widen<DType::", config.fp4 ? "kE2M1" : "kE4M3", ">"),
                                 .params = "sm90::WidenParams",
                                 .threads = WidenParams::kThreads,
                                 .ctas_per_sm = WidenParams::kCtasPerSm});
}

// The optional workspace holds the BF16 GEMM's tile counter, then the flags, a and b.
struct Offsets {
    std::size_t flags = round_up(sizeof(CounterState), std::size_t{launch::kWorkspaceAlignment});
    std::size_t a = flags + WidenParams::kFlags;
    std::size_t b;
    std::size_t end;

    explicit Offsets(const Request& request)
        : b(a + bytes_for(request.m, request.k)), end(b + bytes_for(request.n, request.k)) {}

    static std::size_t bytes_for(std::size_t rows, std::size_t k) {
        return round_up(2 * rows * k, std::size_t{launch::kWorkspaceAlignment});
    }
};

GemmConfig guarded(GemmConfig config) {
    config.guarded = true;
    return config;
}

// The guard waits for the previous kernel, so no weight can be loaded early.
Request with_late_weights(Request request) {
    request.constant_weights = false;
    return request;
}

Request in_bf16(const Request& request) {
    Request plain = with_late_weights(request);
    plain.a = plain.b = {DType::kBF16};
    return plain;
}

// Null if the request cannot be widened.
std::shared_ptr<const Widening> widening_for(const Request& request, const Gpu& gpu) {
    // From GEMMs of 256 to 4096 rows on an H200. They include the guarded GEMM that finds nothing to do.
    constexpr double kLaunchesUs = 2;
    constexpr double kMemorySlowness = 1.35;
    if (!can_widen(request)) {
        return nullptr;
    }
    const Tiling tiling = tilings_for(guarded(config_for(request, {}))).front();
    GemmPlan exact = plan_with({.tiling = tiling}, with_late_weights(request), gpu).value();
    exact.config.guarded = true;
    exact.lead_blocks = 0;

    const i64 runs = i64{ceil_div(request.k, WidenParams::kRunElements)} * (request.m + request.n);
    const i64 ctas = std::min<i64>(ceil_div(runs, WidenParams::kThreads / 32), WidenParams::kFlags);
    const double bytes = request.k * (3.0 * request.m + (request.b.is_fp4() ? 2.5 : 3.0) * request.n);
    return std::make_shared<const Widening>(
        Widening{.launch = launch::looping_shape(ctas, WidenParams::kThreads, WidenParams::kCtasPerSm, request, gpu),
                 .exact = std::move(exact),
                 .us = kLaunchesUs + kMemorySlowness * bytes / gpu.memory_bytes_per_us});
}

std::optional<GemmPlan> plan_after(const std::shared_ptr<const Widening>& widening, Choice choice,
                                   const Request& request, const Gpu& gpu) {
    choice.widens = false;
    std::optional<GemmPlan> plan = plan_with(choice, in_bf16(request), gpu);
    if (!plan || !widening || choice.split_k > 1 || choice.tiling.streams_k) {
        return std::nullopt;
    }
    plan->choice.widens = true;
    plan->config.guarded = true;
    plan->widening = widening;
    plan->estimated_us += widening->us;
    return plan;
}

}  // namespace

// The BF16 GEMM rounds differently, so a deterministic call is never widened.
bool can_widen(const Request& request) {
    constexpr double kMostBytes = 512 << 20;  // more workspace than this would surprise a caller
    constexpr int kLeastExtent = 256;         // copying an operand never pays for fewer rows of the other
    const auto is_mx = [](const OperandFormat& format, launch::Access access) {
        return format.has_packed_scales() && format.has_mx_blocks() && format.has_row_scales() &&
               access == launch::Access::kDirect;
    };
    return is_mx(request.a, request.a_access) && is_mx(request.b, request.b_access) &&
           request.grouping == Grouping::kNone && !request.deterministic && request.k % kMxScaleBlock == 0 &&
           request.has_optional_workspace && std::min(request.m, request.n) >= kLeastExtent &&
           2.0 * request.k * (1.0 * request.m + request.n) <= kMostBytes;
}

// On an H200, the prepacked kernels take 3.2 to 3.3 fs for a product, and BF16 takes 2.3. The rule leaves a margin
// for partial waves, and takes the H100's slower memory.
bool outruns_prepacked(const Request& request) {
    constexpr double kSavedUs = 0.8e-9;
    constexpr double kLaunchesUs = 8;
    constexpr double kBytesPerUs = 2.8e6;
    const double bytes = request.k * (3.0 * request.m + 3.6 * request.n);  // b is first unpacked, too
    return can_widen(request) && kSavedUs * request.m * request.n * request.k > kLaunchesUs + bytes / kBytesPerUs;
}

std::optional<GemmPlan> widened_plan(const Choice& choice, const Request& request, const Gpu& gpu) {
    return plan_after(widening_for(request, gpu), choice, request, gpu);
}

void add_widened_plans(std::vector<GemmPlan>& plans, const Request& request, const Gpu& gpu) {
    const std::shared_ptr<const Widening> widening = widening_for(request, gpu);
    if (!widening) {
        return;
    }
    for (const Tiling& tiling : tilings_for(guarded(config_for(in_bf16(request), {})))) {
        for (const Multicast multicast : {Multicast::kNone, Multicast::kA, Multicast::kB}) {
            if (auto plan = plan_after(widening, {.tiling = tiling, .multicast = multicast}, request, gpu)) {
                plans.push_back(*std::move(plan));
            }
        }
    }
}

void add_widening(launch::Plan& plan, const GemmPlan& gemm) {
    const GemmPlan& exact = gemm.widening->exact;
    plan.launches.insert(plan.launches.begin(),
                         {{WidenConfig{exact.config.fp4()}, gemm.widening->launch, "multiplies by the scales"},
                          {exact.config, exact.launch, "does the work if BF16 cannot hold a value"}});
    plan.optional_bytes = Offsets(gemm.request).end;
}

void bind_widened(const GemmPlan& plan, const GemmProblem& problem, launch::Binding& binding) {
    const Offsets offsets(plan.request);
    u8* workspace = reinterpret_cast<u8*>(binding.optional_workspace);
    GemmProblem widened = problem;
    const auto widen = [&](Operand& operand, i64 rows, std::size_t offset) {
        const WidenedOperand source{view_of(operand.values), view_of(operand.scales), workspace + offset,
                                    static_cast<int>(rows)};
        operand = {.values = {source.target, DType::kBF16, problem.k, 1}, .format = {DType::kBF16}};
        return source;
    };
    binding.add(WidenParams{.a = widen(widened.a, problem.m, offsets.a),
                            .b = widen(widened.b, problem.n, offsets.b),
                            .k = plan.request.k,
                            .flags = workspace + offsets.flags,
                            .pdl_trigger = plan.pdl_trigger});
    GemmParams& exact = bind(plan.widening->exact, problem, binding);
    exact.watchdog_ms = plan.watchdog_ms;
    exact.guard = bind(plan, widened, binding).guard = workspace + offsets.flags;
}

std::vector<jit::KernelSource> widening_kernels() {
    return {source_of(WidenConfig{false}), source_of(WidenConfig{true})};
}

}  // namespace gemmsmith::sm90
