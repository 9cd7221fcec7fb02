// Looks for one of CUDA's libraries where users install them.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "core/os/fork_safe.h"
#include "core/os/shared_library.h"

namespace gemmsmith {

struct LibraryQuery {
    const char* title;      // for messages: "NVRTC"
    const char* role = "";  // follows the title where no library is found: ", the compiler for the GPU kernels,"
    const char* variable;   // names the user's file or folder. When it is set, nothing else is tried
    std::vector<std::string> names;  // file names, in order of preference
    bool prefers_loaded = false;     // a copy that the process has loaded comes before the added folders, not after
    // Returns "" if it takes the library, and otherwise why not, in words that follow the library's path.
    std::function<std::string(const SharedLibrary&)> adopt;
};

class LibrarySearch {
public:
    void add_folder(const std::string& folder);

    // Offers libraries until one is adopted: from the added folders and the process, then from the loader's path, and
    // last from a toolkit. If none is, throws Error, which says why those that exist were refused.
    void find(const LibraryQuery& query);

private:
    std::vector<std::string>& folders() {
        return folders_.get([] { return std::vector<std::string>{}; });
    }

    ForkSafeMutex mutex_;
    Lazy<std::vector<std::string>> folders_;
};

}  // namespace gemmsmith
