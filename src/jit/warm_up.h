#pragma once

#include <functional>
#include <span>
#include <string_view>

#include "jit/jit.h"

namespace gemmsmith::jit {

struct WarmUpProgress {
    int total = 0;
    int done = 0;      // less than `total` at the end only when cancelled
    int compiled = 0;  // the rest of `done` were in the cache already
    int unsaved = 0;   // compiled, but no folder could be written
};

// Returns false to cancel. It may also throw.
using WarmUpCallback = std::function<bool(const WarmUpProgress&)>;

// Puts the kernels in the cache, with a thread for each core that this process may use unless `threads` is positive.
// `callback` runs on the calling thread: at the start, as kernels finish, and at least ten times a second.
// Cancelling, or the first error, lets the compiles in flight finish and starts no more.
WarmUpProgress warm_up(std::span<const KernelSource> sources, std::string_view target,
                       const WarmUpCallback& callback = {}, int threads = 0);

}  // namespace gemmsmith::jit
