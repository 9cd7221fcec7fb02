// What the environment asks of every launch.
#pragma once

#include <string>
#include <string_view>

namespace gemmsmith::launch {

// Under GEMMSMITH_WATCHDOG, far longer than any kernel runs, even in a sanitizer. Otherwise 0.
int watchdog_ms();

bool is_logging();

// Whether the process has not yet logged what this text describes.
bool is_first_log_of(const std::string& text);

// Prints the text, unless the process has done so before.
void log_once(const std::string& text);

// For those who come from DeepGEMM, which has kernels of its own for SM100 and SM103: the first kernel that is loaded
// on such a GPU then prints that ours are the portable ones.
void ask_for_portable_notice();
void give_portable_notice(std::string_view target);

}  // namespace gemmsmith::launch
