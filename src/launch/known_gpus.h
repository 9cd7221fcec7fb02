#pragma once

#include <string_view>

#include "core/gpu.h"

namespace gemmsmith::launch {

// Such as "h100" or "a100", for planning with no GPU at hand. A real call always asks the driver. Throws Error for
// other names.
Gpu known_gpu(std::string_view name);

}  // namespace gemmsmith::launch
