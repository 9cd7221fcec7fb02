// The entry points about the library itself.
#include <algorithm>
#include <cstring>

#include "api/c/convert.h"
#include "api/c/status.h"
#include "core/settings.h"
#include "cuda/device.h"
#include "dispatch/inspect.h"
#include "jit/warm_up.h"

using namespace gemmsmith;
using namespace gemmsmith::c_api;

const char* gemmsmith_version() {
    return GEMMSMITH_BUILD_VERSION;
}

gemmsmith_status gemmsmith_warmup(const char* target) {
    return guarded([&] {
        if (target == nullptr && cuda::device_count() == 0) {
            fail(ErrorKind::kUnavailable,
                 "warmup: target is NULL, and there is no GPU to ask. Pass one, such as \"sm_90a\".");
        }
        const std::string chosen = target != nullptr ? target : cuda::target_of(cuda::current_device());
        const jit::WarmUpProgress result =
            jit::warm_up(dispatch::kernel_sources(chosen, /*serving_only=*/true), chosen);
        if (result.unsaved > 0) {
            fail(ErrorKind::kUnavailable, "warmup: ", result.unsaved, " kernels were compiled but could not be saved. ",
                 "Set GEMMSMITH_CACHE_DIR to a folder that can be written.");
        }
    });
}

gemmsmith_status gemmsmith_get_stats(gemmsmith_stats* stats) {
    return guarded([&] {
        const gemmsmith_stats ours{.size = tagged_size("get_stats", "stats", &required("get_stats", "stats", stats)),
                                   .compiled = counters.compiled,
                                   .compile_us = counters.compile_us,
                                   .cache_hits = counters.cache_hits,
                                   .loaded = counters.loaded,
                                   .launches = counters.launches,
                                   .scratch_bytes = counters.workspace_bytes,
                                   .cpu_calls = counters.cpu_calls};
        std::memset(stats, 0, ours.size);
        std::memcpy(stats, &ours, std::min(sizeof(ours), ours.size));
    });
}
