#include "core/os/environment.h"

#include <pwd.h>
#include <unistd.h>

#include <cstdlib>
#include <vector>

#include "core/os/fork_safe.h"

namespace gemmsmith {
namespace {

// `look_up` is getpwuid_r or getpwnam_r.
std::string home_in_database(const auto& look_up, auto user) {
    const DelayFork delay;  // the user database has locks of its own
    passwd record{};
    passwd* found = nullptr;
    std::vector<char> strings(16384);
    look_up(user, &record, strings.data(), strings.size(), &found);
    return found == nullptr ? "" : found->pw_dir;
}

}  // namespace

std::string environment_text(const char* name) {
    const char* value = std::getenv(name);
    return value == nullptr ? "" : value;
}

std::string home_folder() {
    const std::string home = environment_text("HOME");
    return home.starts_with('/') ? home : home_in_database(getpwuid_r, geteuid());
}

std::string expand_home(const std::string& path) {
    const std::string first = path.substr(0, path.find('/'));
    const bool is_own = first == "~" || first == "$HOME" || first == "${HOME}";
    if (!is_own && !first.starts_with('~')) {
        return path;
    }
    const std::string home = is_own ? home_folder() : home_in_database(getpwnam_r, first.c_str() + 1);
    return home.empty() ? "" : home + path.substr(first.size());
}

std::string environment_path(const char* name) {
    const std::string text = environment_text(name);
    const std::string expanded = expand_home(text);
    return expanded.empty() ? text : expanded;
}

bool environment_flag(const char* name) {
    const std::string value = environment_text(name);
    return !value.empty() && value != "0";
}

}  // namespace gemmsmith
