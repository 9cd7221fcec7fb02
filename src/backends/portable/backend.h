#pragma once

#include "backends/backend.h"

namespace gemmsmith::portable {

// Kernels built on mma.sync and cp.async, for every GPU from sm_80 on.
extern const Backend& kBackend;

}  // namespace gemmsmith::portable
