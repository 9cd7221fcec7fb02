#include "launch/diagnostics.h"

#include <cstdio>
#include <set>

#include "core/os/environment.h"
#include "core/os/fork_safe.h"

namespace gemmsmith::launch {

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

void log_once(const std::string& text) {
    if (is_first_log_of(text)) {
        std::fputs(text.c_str(), stderr);
    }
}

}  // namespace gemmsmith::launch
