#include "jit/files.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <filesystem>

namespace gemmsmith::jit {
namespace {

namespace fs = std::filesystem;

constexpr off_t kLargestFile = off_t{64} << 20;
constexpr mode_t kLockMode = 0644;

// `transfer` is read or write, which may move fewer bytes than they are asked to.
bool transfer_all(const auto& transfer, int descriptor, auto* data, std::size_t size) {
    for (std::size_t done = 0; done < size;) {
        const ssize_t count = transfer(descriptor, data + done, size - done);
        if (count > 0) {
            done += count;
        } else if (count == 0 || errno != EINTR) {
            return false;
        }
    }
    return true;
}

bool may_run(const struct stat& file, const struct stat& folder, bool is_private) {
    if (is_private) {
        return is_trusted(file.st_uid) && (file.st_mode & (S_IWGRP | S_IWOTH)) == 0;
    }
    return (folder.st_mode & S_IWOTH) == 0 || is_trusted(file.st_uid) || file.st_uid == folder.st_uid;
}

bool is_writable_folder(const fs::path& folder) {
    std::error_code ignored;
    return fs::is_directory(folder, ignored) && faccessat(AT_FDCWD, folder.c_str(), W_OK | X_OK, AT_EACCESS) == 0;
}

}  // namespace

bool is_trusted(uid_t user) {
    return user == geteuid() || user == 0;
}

std::optional<std::string> read_file(const Folder& folder, const std::string& name) {
    struct stat folder_status {};
    if (stat(folder.path.c_str(), &folder_status) != 0) {
        return std::nullopt;
    }
    // A stranger's link could lead to a trusted user's file whose bytes the stranger chose.
    const bool follows_links = !folder.is_private && (folder_status.st_mode & S_IWOTH) == 0;
    const int descriptor =
        open((folder.path + '/' + name).c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK | (follows_links ? 0 : O_NOFOLLOW));
    if (descriptor < 0) {
        return std::nullopt;
    }
    struct stat status {};  // of the open file, which nobody can swap for another
    const bool is_usable = fstat(descriptor, &status) == 0 && S_ISREG(status.st_mode) &&
                           status.st_size <= kLargestFile && may_run(status, folder_status, folder.is_private);
    std::string bytes(is_usable ? status.st_size : 0, '\0');
    const bool was_read = is_usable && transfer_all(read, descriptor, bytes.data(), bytes.size());
    close(descriptor);
    return was_read ? std::optional(std::move(bytes)) : std::nullopt;
}

bool write_file_atomically(const Folder& folder, const std::string& name, std::string_view bytes) {
    const std::string path = folder.path + '/' + name;
    std::string temporary = path + std::string(kTemporarySuffix) + std::string(kRandomLetters, 'X');
    const int descriptor = mkostemp(temporary.data(), O_CLOEXEC);
    if (descriptor < 0) {
        return false;
    }
    fchmod(descriptor, folder.is_private ? 0600 : 0644);
    // There is no fsync: an entry that a power cut tears fails its checksum, and is rebuilt.
    const bool written = transfer_all(write, descriptor, bytes.data(), bytes.size());
    if (close(descriptor) == 0 && written && rename(temporary.c_str(), path.c_str()) == 0) {
        return true;
    }
    unlink(temporary.c_str());
    return false;
}

bool make_writable_folder(const Folder& folder) {
    const mode_t mode = folder.is_private ? 0700 : 0755;
    fs::path ancestor;
    for (const fs::path& part : fs::path(folder.path)) {
        ancestor /= part;
        if (mkdir(ancestor.c_str(), mode) == 0) {
            std::error_code ignored;
            fs::permissions(ancestor, static_cast<fs::perms>(mode), fs::perm_options::add, ignored);  // past the umask
        }
    }
    return is_writable_folder(folder.path);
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
    descriptor_ = open(path_.c_str(), O_RDWR | O_CREAT | kFlags, kLockMode);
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
