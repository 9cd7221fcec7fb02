#pragma once

#include "core/call_context.h"
#include "core/problems/indexer.h"

namespace gemmsmith::engine {

// Plans the call for its GPU, finds or compiles the kernel and queues it on the caller's stream.
void run_indexer(const IndexerProblem& problem, const CallContext& context);

}  // namespace gemmsmith::engine
