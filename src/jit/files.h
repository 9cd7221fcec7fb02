// File operations for a cache that many processes share. A failure is a result, never an exception.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace gemmsmith::jit {

// What the files made below add to the path that they are given.
constexpr std::string_view kLockSuffix = ".lock";
constexpr std::string_view kTemporarySuffix = ".part";  // followed by random letters

// Nothing unless it is a regular file, of a size that a kernel can have.
std::optional<std::string> read_file(const std::string& path);

// Readers see the old file or the whole new one. Every user may read it, whatever the umask.
bool write_file_atomically(const std::string& path, std::string_view bytes);

// Creates what is missing of the folder, readable by every user. Returns whether files can be created in it.
bool make_writable_folder(const std::string& folder);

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
