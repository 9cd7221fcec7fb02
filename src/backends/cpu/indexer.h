#pragma once

#include <limits>

#include "core/problems/indexer.h"

namespace gemmsmith::cpu {

constexpr float kCleanedLogit = -std::numeric_limits<float>::infinity();

struct Key {
    const void* values;  // IndexerProblem::head_bytes() of them
    const void* scale;   // FP32, or for FP4 a word of UE8M0
};

// These three read only the windows and the page table, so the rest of the problem may be on any device.
Span window_of_query(const IndexerProblem& problem, int query);
// The page table's entry, which is not clamped.
int page_number(const Pages& pages, int request, int index);
// `key` lies in the query's window.
Key find_key(const IndexerProblem& problem, int query, int key);

// The bits do not depend on the number of threads.
void compute_logits(const IndexerProblem& problem);
// The same, and it adds to counters.cpu_calls.
void run_indexer(const IndexerProblem& problem);

}  // namespace gemmsmith::cpu
