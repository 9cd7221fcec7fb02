#include "engine/indexer.h"

#include <bit>
#include <cstdio>
#include <numeric>

#include "core/error.h"
#include "core/settings.h"
#include "cuda/device.h"
#include "cuda/tensor_map.h"
#include "engine/diagnostics.h"
#include "engine/gpu_state.h"
#include "engine/looping_grid.h"
#include "engine/tuning.h"
#include "kernels/common/indexer_params.h"
#include "plan/indexer.h"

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

void bind_keys(IndexerParams& params, const FlatKeys& keys, const IndexerConfig& config) {
    params.keys = tensor_map({keys.values.data, 1, 0, params.windows.keys, keys.values.row_stride}, params.head_size,
                             config, 1, kTileKeys);
    params.key_scales = static_cast<const u8*>(keys.scales.data);
    params.key_scale_stride = 4 * keys.scales.column_stride;
}

void bind_keys(IndexerParams& params, const Pages& pages, const IndexerConfig& config) {
    const int box_keys = std::gcd(pages.size, kTileKeys);
    params.pages = {.data = static_cast<const u8*>(pages.data),
                    .stride = pages.stride,
                    .table = static_cast<const u8*>(pages.table.data),
                    .table_request_stride = 4 * pages.table.row_stride,
                    .table_entry_stride = 4 * pages.table.column_stride,
                    .count = pages.count,
                    .size = pages.size,
                    .box_shift = std::countr_zero(static_cast<unsigned>(box_keys))};
    if (config.source == KeySource::kPages) {
        params.keys = tensor_map({pages.data, pages.count, pages.stride, pages.size, params.head_size},
                                 params.head_size, config, 1, box_keys);
    }
    // Keys that are read once should not push the logits, which the caller reads next, out of L2.
    if (!pages.are_shared && params.windows.tokens <= config.tiling.block_queries()) {
        params.key_policy = CachePolicy::kEvictFirst;
    }
}

IndexerParams bind(const IndexerProblem& problem, const IndexerConfig& config) {
    const int weight_bytes = bytes_of(problem.weights.dtype);
    IndexerParams params{.windows = problem.windows,
                         .weights = {.data = static_cast<const u8*>(problem.weights.data),
                                     .query_stride = problem.weights.row_stride * weight_bytes,
                                     .head_stride = problem.weights.column_stride * weight_bytes,
                                     .type = problem.weights.dtype},
                         .logits = {.data = static_cast<u8*>(problem.logits.data),
                                    .stride = problem.logits.row_stride * bytes_of(config.logits),
                                    .columns = problem.columns,
                                    .compressed = problem.compressed,
                                    .cleans = problem.cleans},
                         .heads = problem.heads,
                         .head_size = problem.head_size};
    if (problem.windows.keys > 0) {
        const Matrix& queries = problem.queries;
        const std::int64_t count = std::int64_t{problem.windows.requests} * problem.windows.tokens;
        params.queries = tensor_map({queries.data, count, queries.group_stride, problem.heads, queries.row_stride},
                                    problem.head_size, config, config.tiling.group_queries(), 2 * config.tiling.lanes);
        std::visit([&](const auto& keys) { bind_keys(params, keys, config); }, problem.keys);
    }
    return params;
}

void log_once(const IndexerProblem& problem, const IndexerConfig& config, const LoadedKernel& kernel,
              const cuda::LaunchShape& launch) {
    const std::string text =
        concat("gemmsmith: ", problem.call, " for ", problem.heads, " heads of ", problem.head_size, " on ",
               problem.device, "\n  kernel    ", plan::name_of(config), "\n  stages    ",
               IndexerBuffering(config).stages, "\n  launch    ", launch, "\n  cache     ", kernel.cache_file, "\n");
    if (is_first_log_of(text)) {
        std::fputs(text.c_str(), stderr);
    }
}

}  // namespace

void run_indexer(const IndexerProblem& problem, const CallContext& context) try {
    static const int watchdog = watchdog_ms();
    static const bool logs = is_logging();
    const int device = problem.device.ordinal;
    const cuda::DeviceScope scope(device);
    const plan::IndexerRequest request = plan::request_for(problem);
    const std::string& forced = thread_tuning().forced;
    const IndexerConfig config = forced.empty() ? plan::indexer_config(request) : plan::indexer_config(request, forced);
    const LoadedKernel& kernel = kernel_for(config, device);

    const LoopingGrid grid = looping_grid(device, 1);
    const cuda::LaunchShape launch{.blocks = grid.blocks,
                                   .threads = config.tiling.threads(),
                                   .shared_bytes = IndexerBuffering(config).bytes,
                                   .dependent = settings.pdl};
    IndexerParams params = bind(problem, config);
    params.blocks_reciprocal = ~u64{0} / launch.blocks;
    params.invites_next = grid.invites_next;
    params.watchdog_ms = watchdog;
    if (logs) [[unlikely]] {
        log_once(problem, config, kernel, launch);
    }
    kernel.kernel.launch(launch, &params, context.stream);
} catch (const Error& error) {
    fail(error.kind(), problem.call, ": ", error.what());
}

}  // namespace gemmsmith::engine
