#pragma once

#include "backends/backend.h"

namespace gemmsmith::sm90 {

// Hopper's kernels, built on wgmma, TMA and clusters.
extern const Backend& kBackend;

}  // namespace gemmsmith::sm90
