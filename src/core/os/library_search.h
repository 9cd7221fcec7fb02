// Looks for one of CUDA's libraries where users install them.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "core/os/fork_safe.h"
#include "core/os/shared_library.h"

namespace gemmsmith {

struct LibraryQuery {
    std::vector<std::string> names;  // file names, in order of preference
    std::string chosen;              // the user's file or folder. Unless it is empty, nothing else is tried
    bool prefers_loaded = false;     // a copy that the process has loaded comes before the added folders, not after
    // Returns "" if it takes the library, and otherwise why not, in words that follow the library's path.
    std::function<std::string(const SharedLibrary&)> adopt;
};

class LibrarySearch {
public:
    void add_folder(const std::string& folder);

    // Offers libraries until one is adopted: from the added folders and the process, then from the loader's path, and
    // last from a toolkit. Returns why the others that exist were refused, in brackets after a space, or "".
    std::string find(const LibraryQuery& query);

private:
    std::vector<std::string>& folders();

    ForkSafeMutex mutex_;
    Lazy<std::vector<std::string>> folders_;
};

}  // namespace gemmsmith
