#pragma once

#include "core/call_context.h"
#include "core/problems/indexer.h"

namespace gemmsmith::dispatch {

// Hands the problem to the backend of its device, with the checks that GEMMSMITH_CHECK asks for.
void run(const IndexerProblem& problem, const CallContext& context);
void run(const SparseMetadataProblem& problem, const CallContext& context);

}  // namespace gemmsmith::dispatch
