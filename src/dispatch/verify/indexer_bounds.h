// What GEMMSMITH_CHECK=1 does before the indexer runs.
#pragma once

#include <vector>

#include "core/problems/indexer.h"
#include "dispatch/verify/host_copy.h"

namespace gemmsmith::ops {

// A problem whose windows and table of pages have been copied to the host. The rest stays on its device.
class HostBounds {
public:
    HostBounds(const IndexerProblem& problem, const Reader& reader);
    HostBounds(const HostBounds&) = delete;
    HostBounds& operator=(const HostBounds&) = delete;

    [[nodiscard]] const IndexerProblem& problem() const { return problem_; }

private:
    IndexerProblem problem_;
    std::vector<HostMatrix> copies_;
};

// Names the first window, length or used page number that the contract forbids. Needs the problem of a HostBounds.
void require_valid_bounds(const IndexerProblem& problem);

}  // namespace gemmsmith::ops
