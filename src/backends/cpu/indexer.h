#pragma once

#include <limits>

#include "core/problems/indexer.h"

namespace gemmsmith::cpu {

constexpr float kCleanedLogit = -std::numeric_limits<float>::infinity();

struct Key {
    const void* values;  // IndexerProblem::head_bytes() of them
    const void* scale;   // FP32, or for the MX formats a word of UE8M0
};

// The `load` of window_of, for host memory.
struct HostLoad {
    int operator()(const int& from) const { return from; }
};

// These four read only the windows, the page table and the metadata, so the rest of the problem may be on any device.
Span window_of_query(const IndexerProblem& problem, int query);
// The page table's entry, which is not clamped.
int page_number(const Pages& pages, int request, int index);
int metadata_word(const SparseKeys& sparse, int query, int place);
// `key` lies in the query's window.
Key find_key(const IndexerProblem& problem, int query, int key);

// The bits do not depend on the number of threads.
void compute_logits(const IndexerProblem& problem);
// The same, and it adds to counters.cpu_calls.
void run_indexer(const IndexerProblem& problem);

void run(const SparseResolution& step);

}  // namespace gemmsmith::cpu
