#include "backends/portable/indexer.h"

#include <algorithm>
#include <bit>

#include "backends/generic/indexer.h"
#include "cuda/instruction_set.h"
#include "launch/entry_point.h"

namespace gemmsmith::portable {
namespace {

constexpr int kMinHeadSize = 64;

int padded_head_size(int head_size) {
    return std::max(kMinHeadSize, static_cast<int>(std::bit_ceil<unsigned>(head_size)));
}

// For FP8 with a float32 scale for each key.
IndexerConfig fp8_config(int head_size, bool paged, int generation) {
    // From SM90 to SM103 an FP8 mma.sync is a macro, which would widen both operands again for every mma.
    return {.operands = generation == 89 || generation >= 120 ? DType::kE4M3 : DType::kFP16,
            .head_size = padded_head_size(head_size),
            .paged = paged,
            .warps = head_size > 128 ? 4 : 6};
}

// Models use sparse logits only with heads of 128, so smaller ones get no kernels of their own.
IndexerConfig mx_config(DType values, int head_size, bool paged, int sparse_block) {
    return {.values = values,
            .operands = DType::kBF16,
            .head_size = sparse_block > 0 ? kMaxMxHeadSize : padded_head_size(head_size),
            .paged = paged,
            .sparse_block = sparse_block,
            .warps = 6};
}

}  // namespace

IndexerPlan plan_indexer(const IndexerProblem& problem, int generation, int shared_bytes, std::string_view forced) {
    constexpr int kReservedBytes = 1024;  // by the driver, for the second CTA
    constexpr int kEnoughQueries = 4;     // to pay for loading and widening a key
    const bool paged = std::holds_alternative<Pages>(problem.keys);
    IndexerConfig config = problem.is_mx()
                               ? mx_config(problem.queries.dtype, problem.head_size, paged, problem.sparse.block_size)
                               : fp8_config(problem.head_size, paged, generation);
    const auto fits = [&](int queries, int stages, int max_ctas_per_sm) {
        const int bytes = IndexerLayout::of(config, problem.heads, queries, stages).bytes;
        return (bytes + kReservedBytes) * max_ctas_per_sm <= shared_bytes + kReservedBytes;
    };

    // A second CTA keeps the SM busy while the first loads the queries of its next segment.
    const int tokens = problem.windows.tokens;
    int max_ctas_per_sm = fits(std::min(tokens, kEnoughQueries), 1, 2) ? 2 : 1;
    int queries = std::min(tokens, IndexerLayout::kMaxQueries);
    while (queries > 1 && !fits(queries, 1, max_ctas_per_sm)) {
        --queries;
    }
    queries = ceil_div(tokens, ceil_div(tokens, queries));  // as many items, but of one size
    int stages = fits(queries, 2, max_ctas_per_sm) ? 2 : 1;
    if (!forced.empty()) {
        launch::FieldReader read(forced);
        read("warps", config.warps);
        read("queries", queries);
        read("stages", stages);
        read("max_ctas_per_sm", max_ctas_per_sm);
        read.require_all_read();
    }
    return {config, IndexerLayout::of(config, problem.heads, queries, stages), max_ctas_per_sm};
}

std::vector<jit::KernelSource> indexer_kernels(int generation, bool serving_only, bool is_fallback) {
    const bool has_blackwell_calls = !serving_only || generation >= 100;  // servers make them on no other GPU
    std::vector<jit::KernelSource> sources;
    const auto add = [&](bool is_wanted, const IndexerConfig& config) {
        if (is_wanted && (!serving_only || config.head_size == 128)) {
            sources.push_back(source_of(config));
        }
    };
    for (const bool paged : {false, true}) {
        for (int head_size = kMinHeadSize; head_size <= kMaxHeadSize; head_size *= 2) {
            add(!is_fallback, fp8_config(head_size, paged, generation));
        }
        for (const DType values : {DType::kE2M1, DType::kE4M3}) {
            for (int head_size = kMinHeadSize; head_size <= kMaxMxHeadSize; head_size *= 2) {
                add(values == DType::kE2M1 || has_blackwell_calls, mx_config(values, head_size, paged, 0));
            }
            for (const int sparse_block : {8, 16}) {
                add(has_blackwell_calls, mx_config(values, kMaxMxHeadSize, paged, sparse_block));
            }
        }
    }
    if (has_blackwell_calls) {
        sources.push_back(generic::sparse_metadata_source());
    }
    return sources;
}

jit::KernelSource source_of(const IndexerConfig& config) {
    const std::string sparse = config.is_sparse() ? concat("sparse", config.sparse_block, "_") : "";
    return launch::write_source(
        {.name = concat(config.is_fp4() ? "fp4_" : "fp8_", sparse, config.paged ? "paged_" : "", "mqa_logits_portable_",
                        config.head_size, "_as_", launch::ptx_name(config.operands)),
         .header = "kernels/portable/indexer/indexer.cuh",
         .definitions = launch::define_config(config),
         .function = "portable::indexer::compute_logits<kConfig>",
         .params = "portable::IndexerParams",
         .threads = config.threads(),
         .ctas_per_sm = 2,
         .has_dynamic_shared_memory = true});
}

void run_indexer(const IndexerProblem& problem, const launch::GpuCall& call) {
    const IndexerPlan plan =
        plan_indexer(problem, cuda::instruction_set_of(call.device()).generation,
                     cuda::describe(call.device()).shared_bytes_per_cta, launch::thread_tuning().forced);
    const launch::LoopingGrid grid = call.looping_grid(plan.max_ctas_per_sm);

    IndexerParams params{generic::bind_indexer(problem, grid)};
    params.queries = static_cast<const u8*>(problem.queries.data);
    params.query_stride = problem.queries.group_stride;
    params.head_stride = problem.queries.row_stride;
    params.query_scales = generic::per_head_params(problem.query_scales);
    if (const auto* flat = std::get_if<FlatKeys>(&problem.keys)) {
        params.keys = static_cast<const u8*>(flat->values.data);
        params.key_stride = flat->values.row_stride;
        params.key_count = flat->count;
    }
    params.head_bytes = problem.head_bytes();
    params.pages_in_vectors =
        reinterpret_cast<std::uintptr_t>(params.pages.data) % 16 == 0 && params.pages.stride % 16 == 0;
    params.logit_type = problem.logits.dtype;
    params.layout = plan.layout;
    params.metadata = static_cast<const int*>(problem.sparse.metadata.data);
    params.metadata_words = static_cast<int>(problem.sparse.metadata.row_stride);
    const cuda::LaunchShape shape{.ctas = grid.ctas,
                                  .threads = plan.config.threads(),
                                  .shared_bytes = plan.layout.bytes,
                                  .dependent = settings.pdl};
    generic::launch_indexer(problem, call, plan.config, plan.layout.stages, shape, params);
}

}  // namespace gemmsmith::portable
