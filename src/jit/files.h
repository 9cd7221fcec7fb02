// File operations for a cache that many processes share. A failure is a result, never an exception.
#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace gemmsmith::jit {

// What the files made below add to the path that they are given.
constexpr std::string_view kLockSuffix = ".lock";
constexpr std::string_view kTemporarySuffix = ".part";  // followed by kRandomLetters letters and digits
constexpr std::size_t kRandomLetters = 6;

// Entries are code that we run, so whatever the umask, only its creator may write to a folder or a file.
struct Folder {
    std::string path;
    bool is_private = false;  // then nobody else may read it either

    bool operator==(const Folder&) const = default;
};

// This user or root.
bool is_trusted(uid_t user);

// Reads only a regular file of a size that a kernel can have. In a private folder a trusted user must own it, and no
// other may write to it. Where anybody may create files, a trusted user or the folder's owner must own it.
std::optional<std::string> read_file(const Folder& folder, const std::string& name);

// Readers see the old file or the whole new one.
bool write_file_atomically(const Folder& folder, const std::string& name, std::string_view bytes);

// Creates what is missing of the folder and its parents. Returns whether files can be created in it.
bool make_writable_folder(const Folder& folder);

// What make_writable_folder would return, without creating anything.
bool could_write_folder(const std::string& folder);

std::vector<std::string> file_names_in(const std::string& folder);

// One attempt to lock a path against other threads and processes. The lock ends with the scope, or with the process.
// A child would inherit it, so hold it under DelayFork.
class FileLock {
public:
    explicit FileLock(const std::string& path);
    ~FileLock();
    FileLock(const FileLock&) = delete;
    FileLock& operator=(const FileLock&) = delete;

    // False also where the file system has no locks, since waiting would not help there.
    [[nodiscard]] bool held_by_another() const { return held_by_another_; }

private:
    std::string path_;
    int descriptor_;
    bool held_by_another_ = false;
};

}  // namespace gemmsmith::jit
