// An expert layer for a few tokens, as two GEMMs over its unsorted slots and no other kernel.
#pragma once

#include "dispatch/moe.h"

namespace gemmsmith::dispatch {

// Runs the layer that way if its GPU can, and that is faster. Otherwise it returns false, and has done nothing.
bool run_slot_by_slot(const MoeProblem& problem, const CallContext& context);

}  // namespace gemmsmith::dispatch
