#include "dispatch/verify/indexer_bounds.h"

#include <algorithm>
#include <string>

#include "backends/cpu/indexer.h"
#include "ops/args/argument.h"

namespace gemmsmith::ops {
namespace {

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

}  // namespace

HostBounds::HostBounds(const IndexerProblem& problem, const Reader& reader) : problem_(problem) {
    Windows& windows = problem_.windows;
    // A row for each request. The copy keeps the strides.
    const auto copy = [&](const void* data, std::int64_t row_stride, std::int64_t column_stride, std::int64_t columns) {
        const Matrix source{.data = const_cast<void*>(data),
                            .dtype = DType::kInt32,
                            .row_stride = row_stride,
                            .column_stride = column_stride};
        copies_.push_back(HostMatrix::copy(source, windows.requests, columns, reader));
        return static_cast<int*>(copies_.back().view().data);
    };
    windows.starts = copy(windows.starts, 0, windows.start_stride, windows.tokens);
    windows.ends = copy(windows.ends, windows.end_request_stride, windows.end_token_stride, windows.tokens);
    if (auto* pages = std::get_if<Pages>(&problem_.keys)) {
        Matrix& table = pages->table;
        table.data =
            copy(table.data, table.row_stride, table.column_stride, ceil_div<std::int64_t>(windows.keys, pages->size));
    }
}

void require_valid_bounds(const IndexerProblem& problem) {
    if (const auto* pages = std::get_if<Pages>(&problem.keys)) {
        require_valid_requests(problem, *pages);
    } else {
        require_valid_windows(problem);
    }
}

}  // namespace gemmsmith::ops
