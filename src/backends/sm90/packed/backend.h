// Hopper's GEMMs for prepacked MXFP4 weights (kernels/sm90/packed/).
#pragma once

#include "backends/backend.h"

namespace gemmsmith::sm90::packed {

extern const Backend& kBackend;

}  // namespace gemmsmith::sm90::packed
