#include "engine/indexer.h"

#include "core/error.h"

namespace gemmsmith::engine {

void run_indexer(const IndexerProblem& problem, const CallContext& /*context*/) {
    fail(ErrorKind::kUnavailable, problem.call, ": there is no GPU kernel for it. Use tensors on the CPU.");
}

}  // namespace gemmsmith::engine
