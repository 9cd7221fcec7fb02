#include "engine/diagnostics.h"

#include <set>

#include "core/environment.h"
#include "core/fork_safe.h"

namespace gemmsmith::engine {

int watchdog_ms() {
    return environment_flag("GEMMSMITH_WATCHDOG") ? 10000 : 0;
}

bool is_logging() {
    return environment_flag("GEMMSMITH_LOG");
}

bool is_first_log_of(const std::string& text) {
    static constinit Lazy<std::set<std::string>> seen;
    static constinit ForkSafeMutex mutex;
    auto& texts = seen.get([] { return std::set<std::string>{}; });
    const std::lock_guard lock(mutex);
    return texts.insert(text).second;
}

}  // namespace gemmsmith::engine
