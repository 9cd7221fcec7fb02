#include "backends/sm90/indexer_plan.h"

#include <algorithm>
#include <bit>

#include "backends/sm90/mma_source.h"
#include "core/error.h"
#include "launch/fields.h"

namespace gemmsmith {

jit::KernelSource source_of(const PortableIndexerConfig& config) {
    const std::string name = concat(config.is_fp4() ? "fp4_" : "fp8_", config.paged ? "paged_" : "",
                                    "mqa_logits_portable_", config.head_size, "_as_", plan::ptx_name(config.operands));
    return {.name = name,
            .text = concat(
                std::boolalpha, "#include \"kernels/portable/indexer/indexer.cuh\"\nusing namespace gemmsmith;\n\n",
                "constexpr PortableIndexerConfig kConfig{.values = DType::", config.is_fp4() ? "kE2M1" : "kE4M3",  //
                ", .operands = ", plan::enumerator_name(config.operands),                                          //
                ", .head_size = ", config.head_size, ", .paged = ", config.paged, ", .warps = ", config.warps, "};\n\n",
                "extern \"C\" __global__ __launch_bounds__(kConfig.threads(), 2)\n",  //
                "void ", name, "(const __grid_constant__ PortableIndexerParams params) {\n",
                "    portable::indexer::compute_logits<kConfig>(params);\n}\n"),
            .has_dynamic_shared_memory = true};
}

}  // namespace gemmsmith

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
    tiling.max_ctas_per_sm = tiling.splits_keys && heads <= 16 && request.head_size <= 128 ? 2 : 1;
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

constexpr int kLeastPortableHeadSize = 64;

PortableIndexerConfig portable_config(DType values, int head_size, bool paged, int instructions) {
    // From SM90 to SM103 an FP8 mma.sync is a macro, which would widen both operands again for every product.
    const DType fp8_operands = instructions == 89 || instructions >= 120 ? DType::kE4M3 : DType::kFP16;
    return {.values = values,
            .operands = values == DType::kE2M1 ? DType::kBF16 : fp8_operands,
            .head_size = std::max(kLeastPortableHeadSize, static_cast<int>(std::bit_ceil<unsigned>(head_size))),
            .paged = paged,
            .warps = head_size > 128 ? 4 : 6};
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
    read("max_ctas_per_sm", tiling.max_ctas_per_sm);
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

PortableIndexerPlan plan_portable_indexer(const IndexerProblem& problem, int instructions, int shared_bytes,
                                          std::string_view fields) {
    constexpr int kReservedBytes = 1024;  // by the driver, for the second block
    constexpr int kEnoughQueries = 4;     // to pay for loading and widening a key
    const bool paged = std::holds_alternative<Pages>(problem.keys);
    PortableIndexerConfig config = portable_config(problem.queries.dtype, problem.head_size, paged, instructions);
    const auto fits = [&](int queries, int stages, int max_ctas_per_sm) {
        const int bytes = PortableIndexerLayout::of(config, problem.heads, queries, stages).bytes;
        return (bytes + kReservedBytes) * max_ctas_per_sm <= shared_bytes + kReservedBytes;
    };

    // A second block works while the first changes jobs.
    const int tokens = problem.windows.tokens;
    int max_ctas_per_sm = fits(std::min(tokens, kEnoughQueries), 1, 2) ? 2 : 1;
    int queries = std::min(tokens, PortableIndexerLayout::kMostQueries);
    while (queries > 1 && !fits(queries, 1, max_ctas_per_sm)) {
        --queries;
    }
    queries = ceil_div(tokens, ceil_div(tokens, queries));  // as many items, but of one size
    int stages = fits(queries, 2, max_ctas_per_sm) ? 2 : 1;
    if (!fields.empty()) {
        FieldReader read(fields);
        read("warps", config.warps);
        read("queries", queries);
        read("stages", stages);
        read("max_ctas_per_sm", max_ctas_per_sm);
        read.require_all_read();
    }
    return {config, PortableIndexerLayout::of(config, problem.heads, queries, stages), max_ctas_per_sm};
}

std::vector<jit::KernelSource> portable_indexer_sources(DType values, int instructions, bool serving_only) {
    std::vector<jit::KernelSource> sources;
    const int largest = values == DType::kE2M1 ? kMaxFp4HeadSize : kMaxHeadSize;
    for (int head_size = kLeastPortableHeadSize; head_size <= largest; head_size *= 2) {
        for (const bool paged : {false, true}) {
            if (!serving_only || head_size == 128) {
                sources.push_back(source_of(portable_config(values, head_size, paged, instructions)));
            }
        }
    }
    return sources;
}

}  // namespace gemmsmith::plan
