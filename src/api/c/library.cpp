// The entry points about the library itself.
#include <algorithm>
#include <cstring>

#include "api/c/convert.h"
#include "api/c/status.h"
#include "core/settings.h"

using namespace gemmsmith;
using namespace gemmsmith::c_api;

const char* gemmsmith_version() {
    return GEMMSMITH_BUILD_VERSION;
}

gemmsmith_status gemmsmith_get_stats(gemmsmith_stats* stats) {
    return guarded([&] {
        const gemmsmith_stats ours{.size = tagged_size("get_stats", "stats", &required("get_stats", "stats", stats)),
                                   .compiled = counters.compiled,
                                   .compile_us = counters.compile_us,
                                   .cache_hits = counters.cache_hits,
                                   .loaded = counters.loaded,
                                   .launches = counters.launches,
                                   .scratch_bytes = counters.scratch_bytes,
                                   .cpu_calls = counters.cpu_calls};
        std::memset(stats, 0, ours.size);
        std::memcpy(stats, &ours, std::min(sizeof(ours), ours.size));
    });
}
