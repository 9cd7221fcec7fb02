#pragma once

#include <sched.h>

#include <algorithm>
#include <thread>

namespace gemmsmith {

// The cores that the calling thread's affinity mask allows.
inline int usable_cores() {
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof(allowed), &allowed) == 0) {
        return CPU_COUNT(&allowed);
    }
    return std::max(1, static_cast<int>(std::thread::hardware_concurrency()));
}

}  // namespace gemmsmith
