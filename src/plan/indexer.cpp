#include "plan/indexer.h"

#include <algorithm>

#include "plan/fields.h"

namespace gemmsmith::plan {
namespace {

constexpr int kMostLaneHeads = 64;  // their weights and products fill a thread's registers
constexpr int kMostTokens = 12;     // that a block holds at once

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
    IndexerTiling tiling{.lanes = request.heads > kMostLaneHeads ? 2 : 1};
    const bool paged = request.source != KeySource::kFlat;
    tiling.splits_keys = paged && request.tokens <= tiling.group_queries();
    while (tiling.splits_keys && 2 * request.tokens <= tiling.group_queries()) {
        tiling.lanes *= 2;
    }
    const int heads = lane_heads(request, tiling.lanes);
    const bool two_hold_all = paged && !tiling.splits_keys && request.tokens <= 2 * tiling.group_queries();
    tiling.warpgroups = heads > kMostLaneHeads / 2 || two_hold_all ? 2 : 3;
    tiling.blocks_per_sm = tiling.splits_keys && heads <= 16 && request.head_size <= 128 ? 2 : 1;
    return tiling;
}

IndexerConfig config_with(const IndexerTiling& tiling, const IndexerRequest& request) {
    return {.tiling = tiling,
            .source = request.source,
            .logits = request.logits,
            .lane_heads = lane_heads(request, tiling.lanes),
            .steps = ceil_div(request.head_size, 32)};
}

bool is_for_serving(const IndexerRequest& request) {
    return request.source != KeySource::kSmallPages && (request.heads == 32 || request.heads == 64) &&
           request.head_size == 128 && request.tokens <= 8;
}

}  // namespace

IndexerRequest request_for(const IndexerProblem& problem) {
    return {.source = source_of_keys(problem),
            .logits = problem.logits.dtype,
            .heads = problem.heads,
            .head_size = problem.head_size,
            .tokens = problem.windows.tokens};
}

IndexerConfig indexer_config(const IndexerRequest& request) {
    return config_with(tiling_for(request), request);
}

IndexerConfig indexer_config(const IndexerRequest& request, std::string_view fields) {
    IndexerTiling tiling = tiling_for(request);
    FieldReader read(fields);
    read("warpgroups", tiling.warpgroups);
    read("splits_keys", tiling.splits_keys);
    read("lanes", tiling.lanes);
    read("blocks_per_sm", tiling.blocks_per_sm);
    read.require_all_read();
    return config_with(tiling, request);
}

std::vector<IndexerConfig> indexer_catalogue(bool serving_only) {
    std::vector<IndexerConfig> configs;
    for (const KeySource source : {KeySource::kFlat, KeySource::kPages, KeySource::kSmallPages}) {
        for (const DType logits : {DType::kFP32, DType::kBF16}) {
            for (int head_size = 32; head_size <= kMaxHeadSize; head_size += 32) {
                const auto first = std::ssize(configs);
                for (int heads = 8; heads <= kMaxHeads; heads += 8) {
                    for (int tokens = 1; tokens <= kMostTokens; ++tokens) {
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

}  // namespace gemmsmith::plan
