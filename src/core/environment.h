#pragma once

#include <string>

namespace gemmsmith {

// The variable's value now, or "" when it is unset.
std::string environment_text(const char* name);

// False when the variable is unset, empty or "0".
bool environment_flag(const char* name);

}  // namespace gemmsmith
