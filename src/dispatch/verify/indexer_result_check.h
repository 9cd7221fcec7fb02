// What GEMMSMITH_CHECK=2 does after the indexer has run.
#pragma once

#include "core/problems/indexer.h"
#include "dispatch/verify/host_copy.h"

namespace gemmsmith::ops {

// Compares a few logits of a few queries with the CPU backend's, the first and the last of each among them, and all of
// those queries' cleaned columns. Throws Error for one that is wrong. Needs the problem of a HostBounds.
void require_sampled_logits_match(const IndexerProblem& problem, const Reader& reader);

}  // namespace gemmsmith::ops
