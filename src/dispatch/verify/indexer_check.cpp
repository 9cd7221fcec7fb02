// GEMMSMITH_CHECK for the indexer: its windows and page table before the call, and sampled logits after it.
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
void require_valid_windows(const IndexerProblem& problem) {
    const Windows& windows = problem.windows;
    for (int query = 0; query < windows.tokens; ++query) {
        const int start = windows.starts[query * windows.start_stride];
        const int end = windows.ends[query * windows.end_token_stride];
        if (start < 0) {
            refuse(problem.call, "cu_seq_len_k_start[", query, "] is ", start, ", but may not be negative.");
        }
        if (end < 0) {
            refuse(problem.call, "cu_seq_len_k_end[", query, "] is ", end, ", but may not be negative.");
        }
        if (const int length = std::min(end, windows.keys) - start; length > windows.longest) {
            refuse(problem.call, "cu_seq_len_k_end[", query, "] is ", end, ", but the window starts at ", start,
                   " and max_seqlen_k is ", problem.columns, ". Pass a max_seqlen_k of at least ", length, ".");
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
    HostMatrix scales(problem.is_fp4() ? DType::kInt32 : DType::kFP32, 1, count);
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
                             .keys = FlatKeys{.values = keys.view(), .scales = scales.view()},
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

    // The same problem with its windows and page table on the host. Each has a row per request, and keeps its strides.
    IndexerProblem readable = problem;
    Windows& windows = readable.windows;
    std::vector<HostMatrix> copies;
    const auto copy = [&](const void* data, std::int64_t row_stride, std::int64_t column_stride, std::int64_t columns) {
        const Matrix source{const_cast<void*>(data), DType::kInt32, row_stride, column_stride};
        return static_cast<int*>(
            copies.emplace_back(HostMatrix::copy(source, windows.requests, columns, reader)).view().data);
    };
    windows.starts = copy(windows.starts, 0, windows.start_stride, windows.tokens);
    windows.ends = copy(windows.ends, windows.end_request_stride, windows.end_token_stride, windows.tokens);
    if (auto* pages = std::get_if<Pages>(&readable.keys)) {
        Matrix& table = pages->table;
        table.data =
            copy(table.data, table.row_stride, table.column_stride, ceil_div<std::int64_t>(windows.keys, pages->size));
        require_valid_requests(readable, *pages);
    } else {
        require_valid_windows(readable);
    }

    run(problem, context);
    if (level == CheckLevel::kResults) {
        for (const int query : sample_indices(0, std::int64_t{windows.requests} * windows.tokens, kSampledQueries)) {
            require_row_matches(readable, query, reader);
        }
    }
}

}  // namespace gemmsmith::dispatch
