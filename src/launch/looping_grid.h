#pragma once

#include "core/settings.h"
#include "cuda/device.h"

namespace gemmsmith::engine {

// The grid of a kernel that loops over its work, and needs no plan.
struct LoopingGrid {
    int blocks;
    bool pdl_trigger;  // not under an SM limit: the next kernel would wait on the SMs that it keeps free
};

// Under an SM limit there are no more blocks than SMs, because the hardware spreads blocks over all that it has.
inline LoopingGrid looping_grid(const cuda::DeviceScope& scope, int max_ctas_per_sm) {
    const int sms = scope.sms();
    const int limit = settings.sm_limit;
    return limit > 0 && limit < sms ? LoopingGrid{limit, false} : LoopingGrid{sms * max_ctas_per_sm, true};
}

}  // namespace gemmsmith::engine
