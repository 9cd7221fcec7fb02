#include "launch/launch.h"

#include "core/os/environment.h"
#include "core/os/fork_safe.h"
#include "launch/diagnostics.h"

namespace gemmsmith::launch {

LoopingGrid GpuCall::looping_grid(int ctas_per_sm) const {
    const int limit = settings.sm_limit;
    return limit > 0 && limit < sms() ? LoopingGrid{limit, false} : LoopingGrid{sms() * ctas_per_sm, true};
}

void GpuCall::launch(const LoadedKernel& loaded, const cuda::LaunchShape& shape, const void* params) const {
    static constinit Lazy<bool> logs_all;
    if (launches_nothing()) [[unlikely]] {
        return;
    }
    if (logs_all.get([] { return environment_text("GEMMSMITH_LOG") == "all"; })) [[unlikely]] {
        log_once(concat("gemmsmith: ", name_, " launches ", loaded.kernel.name(), " on cuda:", device(),
                        "\n  launch    ", shape, "\n  cache     ", loaded.cache_file, "\n"));
    }
    loaded.kernel.launch(shape, params, stream());
}

}  // namespace gemmsmith::launch
