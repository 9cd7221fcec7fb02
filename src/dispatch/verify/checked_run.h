// GEMMSMITH_CHECK. Level 1 refuses, before anything runs, the device-side indices that a kernel would have to clamp.
// Level 2 also waits for the result, and throws Error if a sample of it differs from the CPU backend's by more than
// tensor cores' rounding explains. Where memory cannot be read (see Reader::can_read), the call runs unchecked.
#pragma once

#include <cstdint>
#include <functional>
#include <span>

#include "core/call_context.h"
#include "core/check_level.h"
#include "core/problems/gemm.h"
#include "core/problems/indexer.h"

namespace gemmsmith::dispatch {

template <typename Problem>
using Runner = std::function<void(const Problem&, const CallContext&)>;

// For groups along K, `ks_cpu` is the caller's host copy of the lengths, or empty.
void run_checked(const GemmProblem& problem, const CallContext& context, std::span<const std::int64_t> ks_cpu,
                 CheckLevel level, const Runner<GemmProblem>& run);

void run_checked(const IndexerProblem& problem, const CallContext& context, CheckLevel level,
                 const Runner<IndexerProblem>& run);

// Refuses the first window, live block index or page number that the metadata of sparse logits would have to clamp.
void require_valid_blocks(const SparseMetadataProblem& problem, const CallContext& context);

// Refuses the first entry of a grouped GEMM's layout that a backend would have to clamp, or that disagrees with
// `ks_cpu`. The layout is in host memory. `ks_cpu` is empty, or has a length for each group along K.
void require_valid_layout(const GemmProblem& problem, std::span<const std::int64_t> ks_cpu);

}  // namespace gemmsmith::dispatch
