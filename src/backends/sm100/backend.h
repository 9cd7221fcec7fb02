#pragma once

#include "backends/backend.h"

namespace gemmsmith::sm100 {

// GEMM kernels built on tcgen05 and tensor memory, for the B200 and the B300.
extern const Backend& kBackend;

}  // namespace gemmsmith::sm100
