// What the environment asks of every launch.
#pragma once

#include <string>

namespace gemmsmith::launch {

// Under GEMMSMITH_WATCHDOG, far longer than any kernel runs, even in a sanitizer. Otherwise 0.
int watchdog_ms();

bool is_logging();

// Whether the process has not yet logged what this text describes.
bool is_first_log_of(const std::string& text);

// Prints the text, unless the process has done so before.
void log_once(const std::string& text);

}  // namespace gemmsmith::launch
