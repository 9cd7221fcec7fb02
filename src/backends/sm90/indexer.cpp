#include "backends/sm90/indexer.h"

#include <bit>
#include <cstdio>
#include <numeric>

#include "backends/sm90/indexer_plan.h"
#include "core/error.h"
#include "core/settings.h"
#include "cuda/backend.h"
#include "cuda/device.h"
#include "cuda/tensor_map.h"
#include "kernels/common/indexer/params.h"
#include "launch/diagnostics.h"
#include "launch/gpu_state.h"
#include "launch/looping_grid.h"
#include "launch/tuning.h"

namespace gemmsmith::engine {
namespace {

// Stacks of rows of FP8 values. Strides count bytes.
struct Stacks {
    const void* data;
    std::int64_t count;
    std::int64_t stride;
    std::int64_t rows;
    std::int64_t row_stride;
};

TensorMap tensor_map(const Stacks& stacks, int head_size, const IndexerConfig& config, int box_stacks, int box_rows) {
    const auto wide = [](std::int64_t value) { return static_cast<std::uint64_t>(value); };
    const auto narrow = [](int value) { return static_cast<std::uint32_t>(value); };
    return cuda::encode(
        {.data = stacks.data,
         .rank = 3,
         .shape = {wide(head_size), wide(stacks.rows), wide(stacks.count)},
         .byte_strides = {wide(stacks.row_stride), wide(stacks.count == 1 ? stacks.row_stride : stacks.stride)},
         .box = {narrow(config.chunk_bytes()), narrow(box_rows), narrow(box_stacks)},
         .swizzle_bytes = config.chunk_bytes()});
}

PageParams page_params(const Pages& pages) {
    return {.data = static_cast<const u8*>(pages.data),
            .stride = pages.stride,
            .table = static_cast<const u8*>(pages.table.data),
            .table_request_stride = 4 * pages.table.row_stride,
            .table_entry_stride = 4 * pages.table.column_stride,
            .count = pages.count,
            .size = pages.size,
            .box_shift = std::countr_zero(static_cast<unsigned>(std::gcd(pages.size, kTileKeys)))};
}

WeightParams per_head_params(const Matrix& matrix) {
    return {.data = static_cast<const u8*>(matrix.data),
            .query_stride = matrix.row_stride * bytes_of(matrix.dtype),
            .head_stride = matrix.column_stride * bytes_of(matrix.dtype),
            .type = matrix.dtype};
}

IndexerCall bind_call(const IndexerProblem& problem, const LoopingGrid& grid) {
    IndexerCall call{.windows = problem.windows,
                     .weights = per_head_params(problem.weights),
                     .logits = {.data = static_cast<u8*>(problem.logits.data),
                                .stride = problem.logits.row_stride * bytes_of(problem.logits.dtype),
                                .columns = problem.columns,
                                .compressed = problem.compressed,
                                .cleans = problem.cleans},
                     .heads = problem.heads,
                     .head_size = problem.head_size,
                     .blocks_reciprocal = ~u64{0} / grid.blocks,
                     .pdl_trigger = grid.pdl_trigger};
    if (const auto* flat = std::get_if<FlatKeys>(&problem.keys)) {
        call.key_scales = static_cast<const u8*>(flat->scales.data);
        call.key_scale_stride = 4 * flat->scales.column_stride;
    } else {
        call.pages = page_params(std::get<Pages>(problem.keys));
    }
    return call;
}

void bind_maps(IndexerParams& params, const IndexerProblem& problem, const IndexerConfig& config) {
    const Matrix& queries = problem.queries;
    const std::int64_t count = std::int64_t{problem.windows.requests} * problem.windows.tokens;
    params.queries = tensor_map({queries.data, count, queries.group_stride, problem.heads, queries.row_stride},
                                problem.head_size, config, config.tiling.group_queries(), 2 * config.tiling.lanes);
    if (const auto* flat = std::get_if<FlatKeys>(&problem.keys)) {
        params.keys = tensor_map({flat->values.data, 1, 0, params.windows.keys, flat->values.row_stride},
                                 params.head_size, config, 1, kTileKeys);
        return;
    }
    const auto& pages = std::get<Pages>(problem.keys);
    if (config.source == KeySource::kPages) {
        params.keys = tensor_map({pages.data, pages.count, pages.stride, pages.size, params.head_size},
                                 params.head_size, config, 1, 1 << params.pages.box_shift);
    }
    // Keys that are read once should not push the logits, which the caller reads next, out of L2.
    if (!pages.are_shared && params.windows.tokens <= config.tiling.cta_queries()) {
        params.key_policy = CachePolicy::kEvictFirst;
    }
}

void log_once(const IndexerProblem& problem, const std::string& name, int stages, const LoadedKernel& kernel,
              const cuda::LaunchShape& launch) {
    const std::string text = concat("gemmsmith: ", problem.call, " for ", problem.heads, " heads of ",
                                    problem.head_size, " on ", problem.device, "\n  kernel    ", name, "\n  stages    ",
                                    stages, "\n  launch    ", launch, "\n  cache     ", kernel.cache_file, "\n");
    if (is_first_log_of(text)) {
        std::fputs(text.c_str(), stderr);
    }
}

void launch_on_hopper(const IndexerProblem& problem, const cuda::DeviceScope& scope) {
    constexpr int kEarlyTiles = 2;  // gains up to 6% on an H100, where ten lose as much
    static const int watchdog = watchdog_ms();
    static const bool logs = is_logging();
    const int device = problem.device.ordinal;
    const plan::IndexerRequest request = plan::request_for(problem);
    const std::string& forced = thread_tuning().forced;
    const IndexerConfig config = forced.empty() ? plan::indexer_config(request) : plan::indexer_config(request, forced);
    const LoadedKernel& kernel = kernel_for(config, device);

    const LoopingGrid grid = looping_grid(scope, 1);
    const IndexerBuffering buffering(config);
    const cuda::LaunchShape launch{.blocks = grid.blocks,
                                   .threads = config.tiling.threads(),
                                   .shared_bytes = buffering.bytes,
                                   .dependent = settings.pdl};
    IndexerParams params{bind_call(problem, grid)};
    params.watchdog_ms = watchdog;
    if (problem.windows.keys > 0) {
        params.early_tiles = settings.pdl ? kEarlyTiles : 0;
        bind_maps(params, problem, config);
    }
    if (logs) [[unlikely]] {
        log_once(problem, plan::name_of(config), buffering.stages, kernel, launch);
    }
    kernel.kernel.launch(launch, &params, scope.stream());
}

void launch_portable(const IndexerProblem& problem, const cuda::DeviceScope& scope) {
    static const bool logs = is_logging();
    const int device = problem.device.ordinal;
    const plan::PortableIndexerPlan plan =
        plan::plan_portable_indexer(problem, cuda::backend_of(device).instructions,
                                    cuda::describe(device).shared_bytes_per_cta, thread_tuning().forced);
    const LoadedKernel& kernel = kernel_for(plan.config, device);

    const LoopingGrid grid = looping_grid(scope, plan.max_ctas_per_sm);
    const cuda::LaunchShape launch{.blocks = grid.blocks,
                                   .threads = plan.config.threads(),
                                   .shared_bytes = plan.layout.bytes,
                                   .dependent = settings.pdl};
    PortableIndexerParams params{bind_call(problem, grid)};
    params.queries = static_cast<const u8*>(problem.queries.data);
    params.query_stride = problem.queries.group_stride;
    params.head_stride = problem.queries.row_stride;
    params.query_scales = per_head_params(problem.query_scales);
    if (const auto* flat = std::get_if<FlatKeys>(&problem.keys)) {
        params.keys = static_cast<const u8*>(flat->values.data);
        params.key_stride = flat->values.row_stride;
    }
    params.head_bytes = problem.head_bytes();
    params.pages_in_vectors =
        reinterpret_cast<std::uintptr_t>(params.pages.data) % 16 == 0 && params.pages.stride % 16 == 0;
    params.logit_type = problem.logits.dtype;
    params.layout = plan.layout;
    if (logs) [[unlikely]] {
        log_once(problem, source_of(plan.config).name, plan.layout.stages, kernel, launch);
    }
    kernel.kernel.launch(launch, &params, scope.stream());
}

}  // namespace

void run_indexer(const IndexerProblem& problem, const CallContext& context) try {
    const cuda::DeviceScope scope(problem.device.ordinal, context.stream);
    if (problem.is_fp4() || cuda::backend_of(problem.device.ordinal).portable) {
        launch_portable(problem, scope);
    } else {
        launch_on_hopper(problem, scope);
    }
} catch (const Error& error) {
    fail(error.kind(), problem.call, ": ", error.what());
}

}  // namespace gemmsmith::engine
