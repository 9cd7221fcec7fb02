#include "jit/cache_folders.h"

#include <pwd.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <filesystem>
#include <sstream>

#include "core/environment.h"
#include "core/fork_safe.h"
#include "jit/cache.h"
#include "jit/files.h"

namespace gemmsmith::jit {
namespace {

namespace fs = std::filesystem;

constinit std::atomic<bool> reads_deep_gemm_variable = false;

std::string home_folder() {
    if (std::string home = environment_text("HOME"); !home.empty()) {
        return home;
    }
    const DelayFork delay;  // the user database has locks of its own
    passwd record{};
    passwd* found = nullptr;
    std::vector<char> strings(16384);
    getpwuid_r(geteuid(), &record, strings.data(), strings.size(), &found);
    return found == nullptr ? "" : found->pw_dir;
}

std::string default_folder() {
    if (const fs::path base = environment_text("XDG_CACHE_HOME"); base.is_absolute()) {
        return base / "gemmsmith";
    }
    // /tmp is no last resort: entries are code that we run, and anybody can write there.
    if (const fs::path home = home_folder(); !home.empty()) {
        return home / ".cache" / "gemmsmith";
    }
    return "";
}

enum class FileKind { kForeign, kEntry, kLeftover };

FileKind classify(std::string_view file) {
    const std::optional<EntryName> name = EntryName::parse_prefix(file);
    if (!name) {
        return FileKind::kForeign;
    }
    const std::string_view suffix = file.substr(name->file_name().size());
    if (suffix.empty()) {
        return FileKind::kEntry;
    }
    return suffix == kLockSuffix || suffix.starts_with(kTemporarySuffix) ? FileKind::kLeftover : FileKind::kForeign;
}

// Visits our files in every folder, and counts those for which `visit` returns true.
template <typename Visit>
std::vector<CacheFolder> survey(const Visit& visit) {
    std::vector<CacheFolder> summaries;
    for (const std::string& folder : cache_folders()) {
        CacheFolder summary{.path = folder, .writable = could_write_folder(folder)};
        for (const std::string& file : file_names_in(folder)) {
            const FileKind kind = classify(file);
            const fs::path path = fs::path(folder) / file;
            std::error_code error;
            const std::uintmax_t bytes = fs::file_size(path, error);
            if (kind != FileKind::kForeign && !error && visit(path)) {
                summary.entries += kind == FileKind::kEntry ? 1 : 0;
                summary.bytes += static_cast<std::int64_t>(bytes);
            }
        }
        summaries.push_back(summary);
    }
    return summaries;
}

}  // namespace

std::vector<std::string> cache_folders() {
    std::vector<std::string> folders;
    const auto add = [&](const std::string& folder) {
        if (!folder.empty() && std::ranges::find(folders, folder) == folders.end()) {
            folders.push_back(folder);
        }
    };
    std::istringstream list(environment_text("GEMMSMITH_CACHE_DIR"));
    for (std::string folder; std::getline(list, folder, ':');) {
        add(folder);
    }
    const bool chosen = !folders.empty();
    if (reads_deep_gemm_variable) {
        add(environment_text("DG_JIT_CACHE_DIR"));
    }
    if (!chosen) {
        add(default_folder());
    }
    return folders;
}

void add_deep_gemm_cache_folder() {
    reads_deep_gemm_variable = true;
}

std::vector<CacheFolder> list_cache() {
    return survey([](const fs::path&) { return true; });
}

std::vector<CacheFolder> clear_cache() {
    return survey([](const fs::path& path) { return unlink(path.c_str()) == 0; });
}

}  // namespace gemmsmith::jit
