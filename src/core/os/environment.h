#pragma once

#include <string>

namespace gemmsmith {

// The variable's value now, or "" when it is unset.
std::string environment_text(const char* name);

// The user's home: HOME, or else what the user database says. "" when there is none.
std::string home_folder();

// Does what a shell would have done to a leading `~`, `~user` or `$HOME`, since Dockerfiles, service files and
// Kubernetes pass them on as they are. Returns any other path as it is, and "" if there is no such home.
std::string expand_home(const std::string& path);

// The variable's value through expand_home, or as it is if that fails.
std::string environment_path(const char* name);

// False when the variable is unset, empty or "0".
bool environment_flag(const char* name);

}  // namespace gemmsmith
