#include "jit/files.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <fstream>

namespace gemmsmith::jit {
namespace {

namespace fs = std::filesystem;

constexpr std::uintmax_t kLargestFile = std::uintmax_t{64} << 20;
constexpr mode_t kFileMode = 0644;

bool write_all(int descriptor, std::string_view bytes) {
    while (!bytes.empty()) {
        const ssize_t written = write(descriptor, bytes.data(), bytes.size());
        if (written > 0) {
            bytes.remove_prefix(written);
        } else if (written == 0 || errno != EINTR) {
            return false;
        }
    }
    return true;
}

bool is_writable_folder(const fs::path& folder) {
    std::error_code ignored;
    return fs::is_directory(folder, ignored) && faccessat(AT_FDCWD, folder.c_str(), W_OK | X_OK, AT_EACCESS) == 0;
}

}  // namespace

std::optional<std::string> read_file(const std::string& path) {
    std::error_code error;
    const std::uintmax_t size = fs::file_size(path, error);  // an error for all but regular files
    if (error || size > kLargestFile) {
        return std::nullopt;
    }
    std::string bytes(size, '\0');
    if (!std::ifstream(path, std::ios::binary).read(bytes.data(), static_cast<std::streamsize>(size))) {
        return std::nullopt;
    }
    return bytes;
}

bool write_file_atomically(const std::string& path, std::string_view bytes) {
    std::string temporary = path + std::string(kTemporarySuffix) + "XXXXXX";
    const int descriptor = mkostemp(temporary.data(), O_CLOEXEC);
    if (descriptor < 0) {
        return false;
    }
    fchmod(descriptor, kFileMode);
    // There is no fsync: an entry that a power cut tears fails its checksum, and is rebuilt.
    const bool written = write_all(descriptor, bytes);
    if (close(descriptor) == 0 && written && rename(temporary.c_str(), path.c_str()) == 0) {
        return true;
    }
    unlink(temporary.c_str());
    return false;
}

bool make_writable_folder(const std::string& folder) {
    constexpr fs::perms kReadable = fs::perms::owner_all | fs::perms::group_read | fs::perms::group_exec |
                                    fs::perms::others_read | fs::perms::others_exec;
    fs::path ancestor;
    for (const fs::path& part : fs::path(folder)) {
        ancestor /= part;
        std::error_code ignored;
        if (fs::create_directory(ancestor, ignored)) {
            fs::permissions(ancestor, kReadable, fs::perm_options::add, ignored);
        }
    }
    return is_writable_folder(folder);
}

bool could_write_folder(const std::string& folder) {
    std::error_code ignored;
    fs::path nearest = fs::absolute(folder, ignored);
    while (!fs::exists(nearest, ignored) && nearest.has_relative_path()) {
        nearest = nearest.parent_path();
    }
    return is_writable_folder(nearest);
}

std::vector<std::string> file_names_in(const std::string& folder) {
    std::vector<std::string> names;
    std::error_code error;
    for (fs::directory_iterator entry(folder, error); !error && entry != fs::directory_iterator();
         entry.increment(error)) {
        names.push_back(entry->path().filename());
    }
    return names;
}

FileLock::FileLock(const std::string& path) : path_(path + std::string(kLockSuffix)) {
    constexpr int kFlags = O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK;
    // NFS locks only files that are open for writing, but another user's lock file can only be read.
    descriptor_ = open(path_.c_str(), O_RDWR | O_CREAT | kFlags, kFileMode);
    if (descriptor_ < 0) {
        descriptor_ = open(path_.c_str(), O_RDONLY | kFlags);
    }
    if (descriptor_ >= 0) {
        held_by_another_ = flock(descriptor_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
    }
}

FileLock::~FileLock() {
    if (descriptor_ < 0) {
        return;
    }
    // Two callers may then hold locks on the old file and on a new one, but by now both find the finished entry.
    if (!held_by_another_) {
        unlink(path_.c_str());
    }
    close(descriptor_);
}

}  // namespace gemmsmith::jit
