#include "backends/sm90/swiglu_gemm.h"

#include <cstdio>

#include "backends/generic/moe_kernels.h"
#include "backends/sm90/bind.h"
#include "backends/sm90/plan_text.h"
#include "core/error.h"
#include "core/memo.h"
#include "cuda/backend.h"
#include "cuda/device.h"
#include "cuda/tensor_map.h"
#include "kernels/sm90/gemm/swiglu_params.h"
#include "launch/diagnostics.h"
#include "launch/gpu_state.h"

namespace gemmsmith::engine {
namespace {

struct Key {
    plan::Request request;
    const Gpu* gpu;
    bool interleaved;

    bool operator==(const Key&) const = default;
};

struct KeyHash {
    std::size_t operator()(const Key& key) const { return std::size_t{1000003} * key.request.m + key.request.n; }
};

// One map walks the runs of all the experts, so those must be evenly spaced.
bool has_even_runs(const GemmProblem& product) {
    const Matrix& b = product.b.values;
    return (product.groups.count == 1 || b.group_stride == product.n * b.row_stride) &&
           product.groups.count * product.n <= kMaxExtent;
}

cuda::TensorMapSpec gate_up_spec(const GemmProblem& product, bool interleaved) {
    const Matrix& b = product.b.values;
    const u64 experts = product.groups.count;
    const u64 rows = interleaved ? 2 * kInterleavedRun : product.n;
    const u64 matrix_bytes = interleaved || experts == 1 ? rows * b.row_stride : b.group_stride;
    const u32 box_rows = interleaved ? kInterleavedRun : kScaleBlock;
    return {.data = b.data,
            .rank = 3,
            .shape = {static_cast<u64>(product.k), rows, experts * product.n / rows},
            .byte_strides = {static_cast<u64>(b.row_stride), matrix_bytes},
            .box = {kBlockBytes, box_rows, kScaleBlock / box_rows}};
}

}  // namespace

std::optional<plan::Plan> swiglu_plan_for(const GemmProblem& product, bool interleaved, void* stream) try {
    thread_local Memo<Key, std::optional<plan::Plan>, KeyHash, 256> plans;
    const cuda::DeviceScope scope(product.device.ordinal, stream);
    const Key key{plan::request_for(product), &measured_gpu(scope), interleaved};
    if (!plan::can_end_in_swiglu(key.request) || (interleaved && !has_even_runs(product))) {
        return std::nullopt;
    }
    if (const auto* found = plans.find(key)) [[likely]] {
        return *found;
    }
    if (cuda::backend_of(scope.device()).portable) {
        return std::nullopt;
    }
    return plans.keep(key, plan::plan_swiglu(key.request, *key.gpu, interleaved));
} catch (const Error& error) {
    fail(error.kind(), product.call, ": ", error.what());
}

void run_swiglu_gemm(const plan::Plan& plan, const GemmProblem& product, const Gating& gating, void* stream) try {
    const cuda::DeviceScope scope(product.device.ordinal, stream);
    const LoadedKernel& loaded = kernel_for(plan.config, product.device.ordinal);
    if (is_logging() && is_first_log_of(concat(product.device, plan.request, plan))) [[unlikely]] {
        const std::string log = concat("gemmsmith: ", product.call, " ", plan.request, " on ", product.device, "\n",
                                       plan, "  cache     ", loaded.cache_file, "\n");
        std::fputs(log.c_str(), stderr);
    }
    SwigluParams params{bind(plan, product, nullptr, nullptr).gemm, gating};
    params.b = cuda::encode(gate_up_spec(product, gating.interleaved));
    params.b_edge = {};
    params.watchdog_ms = watchdog_ms();
    loaded.kernel.launch(plan.launch, &params, stream);
} catch (const Error& error) {
    fail(error.kind(), product.call, ": ", error.what());
}

}  // namespace gemmsmith::engine
