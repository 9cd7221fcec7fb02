// What the environment asks of every launch.
#pragma once

#include <string>

namespace gemmsmith::engine {

// Under GEMMSMITH_WATCHDOG, far longer than any honest kernel, even under a sanitizer. Otherwise 0.
int watchdog_ms();

bool is_logging();

// Whether the process has not yet logged the problem that this text describes.
bool is_first_log_of(const std::string& text);

}  // namespace gemmsmith::engine
