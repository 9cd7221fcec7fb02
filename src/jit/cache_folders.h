// Where the disk cache is, and what the command line does with it.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "jit/files.h"

namespace gemmsmith::jit {

// GEMMSMITH_CACHE_DIR as it is now, or else the user's cache folder. A folder that the user did not name there is
// private: one that is too open is closed, or else left out. Empty for a user who has no home.
std::vector<Folder> cache_folders();

// From now on DG_JIT_CACHE_DIR names one more folder: after those of GEMMSMITH_CACHE_DIR, or before the user's own.
// Frameworks set that variable unasked, so it must not hide a folder that has been warmed up.
void add_deep_gemm_cache_folder();

struct CacheFolder {
    std::string path;
    std::int64_t entries = 0;
    std::int64_t bytes = 0;
    bool writable = false;  // or can be created
    bool trusted = true;    // false for a private folder that is left out, since another user can write to it
};

// What each folder holds. It creates no folder.
std::vector<CacheFolder> list_cache();

// Removes our files, and no others, from every writable folder. Returns what was removed from each folder.
std::vector<CacheFolder> clear_cache();

}  // namespace gemmsmith::jit
