#include "jit/cache_folders.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cctype>
#include <filesystem>
#include <fstream>
#include <sstream>

#include "core/error.h"
#include "core/os/environment.h"
#include "jit/cache.h"

namespace gemmsmith::jit {
namespace {

namespace fs = std::filesystem;

constinit std::atomic<bool> reads_deep_gemm_variable = false;

std::string default_folder() {
    if (const fs::path base = environment_path("XDG_CACHE_HOME"); base.is_absolute()) {
        return base / "gemmsmith";
    }
    // /tmp is no last resort: entries are code that we run, and anybody can write there.
    if (const fs::path home = home_folder(); !home.empty()) {
        return home / ".cache" / "gemmsmith";
    }
    return "";
}

enum class FileKind { kForeign, kEntry, kLeftover };

// A temporary file holds the start of a cubin, if anything.
bool is_temporary(std::string_view suffix, const fs::path& path) {
    constexpr std::string_view kElfMagic = "\177ELF";
    if (!suffix.starts_with(kTemporarySuffix) || suffix.size() != kTemporarySuffix.size() + kRandomLetters ||
        !std::ranges::all_of(suffix.substr(1), [](unsigned char letter) { return std::isalnum(letter) != 0; })) {
        return false;
    }
    std::string start(kElfMagic.size(), '\0');
    std::ifstream file(path, std::ios::binary);
    file.read(start.data(), std::ssize(start));
    return file.is_open() && kElfMagic.starts_with(start.substr(0, file.gcount()));
}

FileKind classify(const fs::path& path) {
    const std::string file = path.filename();
    const std::optional<EntryName> name = EntryName::parse_prefix(file);
    std::error_code ignored;
    if (!name || !fs::is_regular_file(fs::symlink_status(path, ignored))) {
        return FileKind::kForeign;
    }
    const std::string suffix = file.substr(name->file_name().size());
    if (suffix.empty()) {
        return FileKind::kEntry;
    }
    const bool is_lock = suffix == kLockSuffix && fs::is_empty(path, ignored);
    return is_lock || is_temporary(suffix, path) ? FileKind::kLeftover : FileKind::kForeign;
}

// Takes other users' permissions off a private folder, if it is ours. Returns whether only trusted users can write.
// DG_JIT_CACHE_DIR may name a folder that serves others too, such as /tmp, so that one is closed only if need be, and
// only if it holds nothing but our files.
bool secure(const std::string& path) {
    struct stat link {};
    struct stat folder {};
    if (lstat(path.c_str(), &link) != 0 || stat(path.c_str(), &folder) != 0) {
        return true;  // it has yet to be made
    }
    if (!is_trusted(link.st_uid) || !is_trusted(folder.st_uid)) {
        return false;
    }
    const auto is_open_to_writers = [&] { return (folder.st_mode & (S_IWGRP | S_IWOTH)) != 0; };
    const auto is_ours_alone = [&] {
        const auto is_ours = [&](const std::string& file) {
            return classify(fs::path(path) / file) != FileKind::kForeign;
        };
        return (folder.st_mode & S_ISVTX) == 0 && std::ranges::all_of(file_names_in(path), is_ours);
    };
    if (S_ISDIR(folder.st_mode) && folder.st_uid == geteuid() && (folder.st_mode & (S_IRWXG | S_IRWXO)) != 0 &&
        (path == default_folder() || (is_open_to_writers() && is_ours_alone()))) {
        chmod(path.c_str(), folder.st_mode & S_IRWXU);
        stat(path.c_str(), &folder);  // some file systems ignore modes
    }
    return !is_open_to_writers();
}

bool is_usable(const Folder& folder) {
    return !folder.is_private || secure(folder.path);
}

std::vector<Folder> named_folders() {
    std::vector<Folder> folders;
    const auto add = [&](const std::string& path, bool is_private) {
        if (!path.empty() && std::ranges::find(folders, path, &Folder::path) == folders.end()) {
            folders.push_back({.path = path, .is_private = is_private});
        }
    };
    std::istringstream list(environment_text("GEMMSMITH_CACHE_DIR"));
    for (std::string text; std::getline(list, text, ':');) {
        const std::string path = expand_home(text);
        if (path.empty() && !text.empty()) {
            fail(ErrorKind::kInvalidArgument, "GEMMSMITH_CACHE_DIR names '", text,
                 "', but there is no such home folder. Give the whole path.");
        }
        add(path, false);
    }
    const bool chosen = !folders.empty();
    if (reads_deep_gemm_variable) {
        add(expand_home(environment_text("DG_JIT_CACHE_DIR")), true);
    }
    if (!chosen) {
        add(default_folder(), true);
    }
    return folders;
}

// Visits our files in every usable folder, and counts those for which `visit` returns true.
template <typename Visit>
std::vector<CacheFolder> survey(const Visit& visit) {
    std::vector<CacheFolder> summaries;
    for (const Folder& folder : named_folders()) {
        if (!is_usable(folder)) {
            summaries.push_back({.path = folder.path, .trusted = false});
            continue;
        }
        CacheFolder summary{.path = folder.path, .writable = could_write_folder(folder.path)};
        for (const std::string& file : file_names_in(folder.path)) {
            const fs::path path = fs::path(folder.path) / file;
            const FileKind kind = classify(path);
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

std::vector<Folder> cache_folders() {
    std::vector<Folder> folders = named_folders();
    std::erase_if(folders, [](const Folder& folder) { return !is_usable(folder); });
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
