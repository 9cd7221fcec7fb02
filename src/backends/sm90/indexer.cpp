#include "backends/sm90/indexer.h"

#include <algorithm>

#include "backends/generic/indexer.h"
#include "backends/sm90/mma_source.h"
#include "cuda/tensor_map.h"
#include "launch/entry_point.h"

namespace gemmsmith::sm90 {
namespace {

constexpr int kMaxLaneHeads = 64;  // their weights and accumulators fill a thread's registers
constexpr int kMaxTokens = 12;     // that a CTA holds at once

KeySource source_of_keys(const IndexerProblem& problem) {
    const auto* pages = std::get_if<Pages>(&problem.keys);
    if (pages == nullptr) {
        return KeySource::kFlat;
    }
    const bool strides_fit =
        pages->count == 1 || (pages->stride > 0 && pages->stride % 16 == 0 && pages->stride < (std::int64_t{1} << 40));
    const bool aligned = reinterpret_cast<std::uintptr_t>(pages->data) % 16 == 0 && strides_fit;
    return aligned && pages->size % 8 == 0 ? KeySource::kPages : KeySource::kSmallPages;
}

int lane_heads(const IndexerRequest& request, int lanes) {
    return round_up(ceil_div(request.heads, lanes), 8);
}

IndexerTiling tiling_for(const IndexerRequest& request) {
    IndexerTiling tiling{.lanes = request.heads > kMaxLaneHeads ? 2 : 1};
    const bool paged = request.source != KeySource::kFlat;
    tiling.splits_keys = paged && request.tokens <= tiling.group_queries();
    while (tiling.splits_keys && 2 * request.tokens <= tiling.group_queries()) {
        tiling.lanes *= 2;
    }
    const int heads = lane_heads(request, tiling.lanes);
    const bool two_hold_all = paged && !tiling.splits_keys && request.tokens <= 2 * tiling.group_queries();
    tiling.warpgroups = heads > kMaxLaneHeads / 2 || two_hold_all ? 2 : 3;
    tiling.max_ctas_per_sm = tiling.splits_keys && heads <= 16 && request.head_size <= 128 ? 2 : 1;
    return tiling;
}

bool is_for_serving(const IndexerRequest& request) {
    return request.source != KeySource::kSmallPages && (request.heads == 32 || request.heads == 64) &&
           request.head_size == 128 && request.tokens <= 8;
}

// A map of `groups` matrices of FP8 rows: the heads of each query, or the keys of each page.
TensorMap tensor_map(const Matrix& matrix, u64 groups, u64 rows, u64 head_size, const IndexerConfig& config,
                     u32 box_groups, u32 box_rows) {
    const u64 row_stride = matrix.row_stride;
    return cuda::encode({.data = matrix.data,
                         .shape = {head_size, rows, groups},
                         .byte_strides = {row_stride, groups == 1 ? row_stride : static_cast<u64>(matrix.group_stride)},
                         .box = {static_cast<u32>(config.chunk_bytes()), box_rows, box_groups},
                         .swizzle_bytes = config.chunk_bytes()});
}

void bind_maps(IndexerParams& params, const IndexerProblem& problem, const IndexerConfig& config) {
    const i64 queries = i64{problem.windows.requests} * problem.windows.tokens;
    params.queries = tensor_map(problem.queries, queries, problem.heads, problem.head_size, config,
                                config.tiling.group_queries(), 2 * config.tiling.lanes);
    if (const auto* flat = std::get_if<FlatKeys>(&problem.keys)) {
        params.keys = tensor_map(flat->values, 1, params.windows.keys, params.head_size, config, 1, kTileKeys);
        return;
    }
    const auto& pages = std::get<Pages>(problem.keys);
    if (config.source == KeySource::kPages) {
        const Matrix keys{
            .data = const_cast<void*>(pages.data), .row_stride = params.head_size, .group_stride = pages.stride};
        params.keys =
            tensor_map(keys, pages.count, pages.size, params.head_size, config, 1, 1 << params.pages.box_shift);
    }
    // Keys that are read once should not push the logits, which the caller reads next, out of L2.
    if (!pages.are_shared && params.windows.tokens <= config.tiling.cta_queries()) {
        params.key_policy = CachePolicy::kEvictFirst;
    }
}

}  // namespace

IndexerConfig indexer_config(const IndexerRequest& request, std::string_view forced) {
    IndexerTiling tiling = tiling_for(request);
    if (!forced.empty()) [[unlikely]] {
        launch::read_fields(forced, tiling);
    }
    return {.tiling = tiling,
            .source = request.source,
            .logits = request.logits,
            .lane_heads = lane_heads(request, tiling.lanes),
            .steps = ceil_div(request.head_size, 32)};
}

std::vector<IndexerConfig> indexer_catalogue(bool serving_only) {
    std::vector<IndexerConfig> configs;
    for (const KeySource source : {KeySource::kFlat, KeySource::kPages, KeySource::kSmallPages}) {
        for (const DType logits : {DType::kFP32, DType::kBF16}) {
            for (int head_size = 32; head_size <= kMaxHeadSize; head_size += 32) {
                const auto first = std::ssize(configs);
                for (int heads = 8; heads <= kMaxHeads; heads += 8) {
                    for (int tokens = 1; tokens <= kMaxTokens; ++tokens) {
                        const IndexerRequest request{source, logits, heads, head_size, tokens};
                        const IndexerConfig config = indexer_config(request);
                        const bool is_new = std::find(configs.begin() + first, configs.end(), config) == configs.end();
                        if (is_new && (!serving_only || is_for_serving(request))) {
                            configs.push_back(config);
                        }
                    }
                }
            }
        }
    }
    return configs;
}

std::vector<jit::KernelSource> indexer_kernels(bool serving_only) {
    std::vector<jit::KernelSource> sources;
    for (const IndexerConfig& config : indexer_catalogue(serving_only)) {
        sources.push_back(source_of(config));
    }
    return sources;
}

jit::KernelSource source_of(const IndexerConfig& config) {
    constexpr std::array kSources = {"", "paged_", "small_paged_"};
    const IndexerTiling& tiling = config.tiling;
    return launch::write_source(
        {.name = concat("fp8_", kSources.at(static_cast<std::size_t>(config.source)), "mqa_logits_",
                        tiling.cta_queries(), "x", config.lane_heads * tiling.lanes, "x", 32 * config.steps, "_to_",
                        launch::ptx_name(config.logits)),
         .header = "kernels/sm90/indexer/indexer.cuh",
         .definitions = launch::define_config(config) +
                        mma_source({.width = config.columns(), .left = DType::kE4M3, .right = DType::kE4M3}),
         .function = "sm90::indexer::compute_logits<kConfig, Mma>",
         .params = "sm90::IndexerParams",
         .threads = tiling.threads(),
         .ctas_per_sm = tiling.max_ctas_per_sm,
         .has_dynamic_shared_memory = true,
         .entry_registers = tiling.registers().entry});
}

void run_indexer(const IndexerProblem& problem, const launch::GpuCall& call) {
    constexpr int kEarlyTiles = 2;  // gains up to 6% on an H100, where ten lose as much
    static const int watchdog_ms = launch::watchdog_ms();
    const IndexerRequest request{.source = source_of_keys(problem),
                                 .logits = problem.logits.dtype,
                                 .heads = problem.heads,
                                 .head_size = problem.head_size,
                                 .tokens = problem.windows.tokens};
    const IndexerConfig config = indexer_config(request, launch::thread_tuning().forced);
    const IndexerBuffering buffering(config);
    const launch::LoopingGrid grid = call.looping_grid(1);

    IndexerParams params{generic::bind_indexer(problem, grid)};
    params.watchdog_ms = watchdog_ms;
    if (problem.windows.keys > 0) {
        params.early_tiles = settings.pdl ? kEarlyTiles : 0;
        bind_maps(params, problem, config);
    }
    const cuda::LaunchShape shape{.ctas = grid.ctas,
                                  .threads = config.tiling.threads(),
                                  .shared_bytes = buffering.bytes,
                                  .dependent = settings.pdl};
    generic::launch_indexer(problem, call, config, buffering.stages, shape, params);
}

}  // namespace gemmsmith::sm90
