// GEMMSMITH_CHECK for the indexer: its windows, page table and sparse blocks before the call, and sampled logits after
// it.
#include <algorithm>
#include <cmath>
#include <limits>
#include <string>
#include <vector>

#include "backends/cpu/indexer.h"
#include "backends/cpu/matrix_io.h"
#include "dispatch/verify/checked_run.h"
#include "dispatch/verify/host_copy.h"
#include "dispatch/verify/sampling.h"

namespace gemmsmith::dispatch {
namespace {

// Each sampled key costs two copies from the device.
constexpr int kSampledQueries = 8;
constexpr int kSampledKeys = 16;

// An empty window is valid, and so is one that runs past the last key.
void require_valid_windows(const char* call, const Windows& windows) {
    for (int query = 0; query < windows.tokens; ++query) {
        const int start = windows.starts[query * windows.start_stride];
        const int end = windows.ends[query * windows.end_token_stride];
        if (start < 0) {
            refuse(call, "cu_seq_len_k_start[", query, "] is ", start, ", but may not be negative.");
        }
        if (end < 0) {
            refuse(call, "cu_seq_len_k_end[", query, "] is ", end, ", but may not be negative.");
        }
        if (const int length = std::min(end, windows.keys) - start; length > windows.longest) {
            refuse(call, "cu_seq_len_k_end[", query, "] is ", end, ", but the window starts at ", start,
                   " and max_seqlen_k is ", windows.longest, ". Pass a max_seqlen_k of at least ", length, ".");
        }
    }
}

// The most keys that a token of the request sees.
int checked_context(const IndexerProblem& problem, int request) {
    const Windows& windows = problem.windows;
    int longest = 0;
    for (int token = 0; token < windows.tokens; ++token) {
        const int length = windows.ends[request * windows.end_request_stride + token * windows.end_token_stride];
        if (length < 0 || length > windows.keys) {
            const std::string place = windows.causal ? concat(request) : concat(request, ", ", token);
            refuse(problem.call, "context_lens[", place, "] is ", length, ", but must be from 0 to ", windows.keys,
                   windows.keys == problem.columns ? ", which is max_context_len."
                                                   : ", the keys that block_table and kv_cache have room for.");
        }
        longest = std::max(longest, length);
    }
    return longest;
}

void require_valid_requests(const IndexerProblem& problem, const Pages& pages) {
    for (int request = 0; request < problem.windows.requests; ++request) {
        const auto used = ceil_div<std::int64_t>(checked_context(problem, request), pages.size);
        for (int index = 0; index < used; ++index) {
            if (const int page = cpu::page_number(pages, request, index); page < 0 || page >= pages.count) {
                refuse(problem.call, "block_table[", request, ", ", index, "] is ", page,
                       ", but must be a page of kv_cache, from 0 to ", pages.count - 1, ".");
            }
        }
    }
}

void require_valid_entries(const IndexerProblem& problem, int query) {
    const int block_size = problem.sparse.block_size;
    const auto* pages = std::get_if<Pages>(&problem.keys);
    const auto word = [&](int place) { return cpu::metadata_word(problem.sparse, query, place); };
    const int page_size = pages != nullptr ? pages->size : 0;
    const int live = word(kLiveColumnsWord);
    if (word(kBlockSizeWord) != block_size || word(kPageSizeWord) != page_size || live < 0 || live > problem.columns) {
        refuse(problem.call, "metadata's row ", query, " was not made for this call, which has ",
               problem.columns / block_size, " blocks of ", block_size, " keys",
               pages != nullptr ? concat(" in pages of ", page_size) : " and no pages",
               ". Pass the same sizes to both calls.");
    }
    for (int index = 0; index * block_size < live; ++index) {
        const int entry = word(kFirstEntryWord + index);
        const int number = pages == nullptr || entry < 0 ? entry : slot_of_entry(entry, 0, block_size, page_size).page;
        const int count = pages != nullptr ? pages->count : std::get<FlatKeys>(problem.keys).count;
        if (number < 0 || number >= count) {
            refuse(problem.call, "metadata puts block ", index, " of query ", query,
                   pages != nullptr ? " in page " : " at key ", number,
                   pages != nullptr ? ", but kv_cache has " : ", but kv has ", count,
                   pages != nullptr ? " pages. Correct the block_table that it was made from."
                                    : " keys. Make it with that num_kv_tokens.");
        }
    }
}

// Indices may repeat and come in any order, since vLLM pads a row by repeating its last block.
void require_valid_indices(const char* call, const SparseResolution& step, int query) {
    const Span window = step.window(query, cpu::HostLoad{});
    if (window.length > 0 && !step.unaligned && window.first % step.block_size != 0) {
        refuse(call, "cu_seq_len_k_start[", query, "] is ", window.first, ", which is not a multiple of ",
               step.block_size, ". Turn use_unaligned_ks on.");
    }
    for (int entry = 0; entry < step.live_entries(window); ++entry) {
        const int index = step.index_at(query, entry);
        if (index < step.least_index(window) || index > step.most_index(window)) {
            refuse(call, "sparse_kv_block_indices[", query, ", ", entry, "] is ", index,
                   ", but must be a block that the query sees, from ", step.least_index(window), " to ",
                   step.most_index(window), ".");
        }
        if (const int key = index * step.block_size; step.page_size > 0 && step.page_at(query, key) < 0) {
            refuse(call, "block_table[", query, ", ", key / step.page_size, "] is ", step.page_at(query, key),
                   ", but may not be negative.");
        }
    }
}

// Copies of int32 matrices on the host, which keep their strides.
class HostIntegers {
public:
    explicit HostIntegers(const Reader& reader) : reader_(reader) {}

    int* copy(const void* data, std::int64_t rows, std::int64_t row_stride, std::int64_t columns,
              std::int64_t column_stride) {
        const Matrix source{const_cast<void*>(data), DType::kInt32, row_stride, column_stride};
        return static_cast<int*>(copies_.emplace_back(HostMatrix::copy(source, rows, columns, reader_)).view().data);
    }

    Windows copy(Windows windows) {
        windows.starts = copy(windows.starts, 1, 0, windows.tokens, windows.start_stride);
        windows.ends =
            copy(windows.ends, windows.requests, windows.end_request_stride, windows.tokens, windows.end_token_stride);
        return windows;
    }

private:
    const Reader& reader_;
    std::vector<HostMatrix> copies_;
};

struct ExpectedLogits {
    std::vector<float> values;
    std::vector<float> allowances;  // how far each right logit may be from its value
};

// Copies one query and some keys of its window to the host, and computes them as a problem of their own.
ExpectedLogits expected_logits(const IndexerProblem& problem, int query, const std::vector<int>& sampled,
                               const Reader& reader) {
    const auto count = static_cast<int>(sampled.size());
    const int heads = problem.heads;
    HostMatrix queries = HostMatrix::copy(shifted(problem.queries, query, 0, 0), heads, problem.head_bytes(), reader);
    HostMatrix query_scales = HostMatrix::copy(shifted(problem.query_scales, 0, query, 0), 1, heads, reader);
    HostMatrix weights = HostMatrix::copy(shifted(problem.weights, 0, query, 0), 1, heads, reader);
    HostMatrix keys(problem.queries.dtype, count, problem.head_bytes());
    HostMatrix scales(problem.is_mx() ? DType::kInt32 : DType::kFP32, 1, count);
    for (int index = 0; index < count; ++index) {
        const cpu::Key key = cpu::find_key(problem, query, sampled[index]);
        reader.read(shifted(keys.view(), 0, index, 0).data, key.values, problem.head_bytes());
        reader.read(shifted(scales.view(), 0, 0, index).data, key.scale, sizeof(float));
    }
    const auto compute = [&] {
        std::vector<float> logits(count);
        cpu::compute_logits({.heads = heads,
                             .head_size = problem.head_size,
                             .windows = {.ends = &count, .keys = count, .longest = count},
                             .queries = queries.view(),
                             .query_scales = query_scales.view(),
                             .weights = weights.view(),
                             .keys = FlatKeys{.values = keys.view(), .scales = scales.view(), .count = count},
                             .logits = {.data = logits.data(), .column_stride = 1},
                             .columns = count});
        return logits;
    };
    const std::vector<float> values = compute();
    // Tensor cores truncate as they add. That builds up where a head's terms have one sign, and its score is then large
    // too. This share of the allowance also covers rounding to BF16.
    weights.drop_signs();
    scales.drop_signs();
    std::vector<float> allowances = compute();
    // Where the terms' signs differ, the truncation errors mostly cancel.
    queries.drop_signs();
    keys.drop_signs();
    const std::vector<float> term_sizes = compute();
    for (int index = 0; index < count; ++index) {
        allowances[index] =
            0x1p-6F * allowances[index] + 0x1p-10F * term_sizes[index] + std::numeric_limits<float>::min();
    }
    return {values, allowances};
}

// Checks all of the query's cleaned columns, and a sample of its logits.
void require_row_matches(const IndexerProblem& problem, int query, const Reader& reader) {
    const std::vector<float> found =
        HostMatrix::copy(shifted(problem.logits, 0, query, 0), 1, problem.columns, reader).row(0, problem.columns);
    const auto report = [&](int column, float expected) {
        report_mismatch(problem.call, concat("the logits at row ", query, ", column ", column), found[column],
                        expected);
    };
    const Span window = cpu::window_of_query(problem, query);
    const int first_column = problem.compressed ? 0 : window.first;
    for (int column = 0; problem.cleans && column < problem.columns; ++column) {
        const bool is_outside = column < first_column || column >= first_column + window.length;
        if (is_outside && found[column] != cpu::kCleanedLogit) {
            report(column, cpu::kCleanedLogit);
        }
    }
    if (window.length == 0) {
        return;
    }

    const std::vector<int> keys = sample_indices(window.first, window.length, kSampledKeys);
    const auto [expected, allowances] = expected_logits(problem, query, keys, reader);
    for (int index = 0; index < std::ssize(keys); ++index) {
        const int column = first_column + (keys[index] - window.first);
        const bool is_close = std::abs(found[column] - expected[index]) <= allowances[index];
        if (!is_close && std::isfinite(allowances[index])) {  // else a term is NaN or infinite
            report(column, expected[index]);
        }
    }
}

}  // namespace

void run_checked(const IndexerProblem& problem, const CallContext& context, CheckLevel level,
                 const Runner<IndexerProblem>& run) {
    const Reader reader(problem.call, problem.device, context.stream);
    if (!reader.can_read()) {
        run(problem, context);
        return;
    }

    // The same problem with its windows, and its page table or metadata, on the host. Each has a row per request.
    IndexerProblem readable = problem;
    HostIntegers host(reader);
    const Windows& windows = readable.windows = host.copy(problem.windows);
    if (problem.is_sparse()) {
        Matrix& metadata = readable.sparse.metadata;
        metadata.data = host.copy(metadata.data, windows.requests, metadata.row_stride, metadata.row_stride, 1);
        for (int query = 0; query < windows.requests; ++query) {
            require_valid_entries(readable, query);
        }
    } else if (auto* pages = std::get_if<Pages>(&readable.keys)) {
        Matrix& table = pages->table;
        table.data = host.copy(table.data, windows.requests, table.row_stride,
                               ceil_div<std::int64_t>(windows.keys, pages->size), table.column_stride);
        require_valid_requests(readable, *pages);
    } else {
        require_valid_windows(problem.call, windows);
    }

    run(problem, context);
    if (level == CheckLevel::kResults) {
        for (const int query : sample_indices(0, std::int64_t{windows.requests} * windows.tokens, kSampledQueries)) {
            require_row_matches(readable, query, reader);
        }
    }
}

void require_valid_blocks(const SparseMetadataProblem& problem, const CallContext& context) {
    const Reader reader(problem.call, problem.device, context.stream);
    if (!reader.can_read()) {
        return;
    }
    SparseResolution step = problem.step;
    HostIntegers host(reader);
    const Windows& windows = step.windows = host.copy(step.windows);
    step.indices =
        host.copy(step.indices, step.queries(), step.index_query_stride, step.blocks, step.index_block_stride);
    if (step.page_size == 0) {
        require_valid_windows(problem.call, windows);
    } else {
        step.table = host.copy(step.table, step.queries(), step.table_query_stride,
                               ceil_div<std::int64_t>(windows.keys, step.page_size), step.table_entry_stride);
        for (int query = 0; query < step.queries(); ++query) {
            if (const int length = windows.ends[query * windows.end_request_stride];
                length < 0 || length > windows.keys) {
                refuse(problem.call, "context_lens[", query, "] is ", length, ", but must be from 0 to ", windows.keys,
                       ", the keys that block_table has room for.");
            }
        }
    }
    for (int query = 0; query < step.queries(); ++query) {
        require_valid_indices(problem.call, step, query);
    }
}

}  // namespace gemmsmith::dispatch
