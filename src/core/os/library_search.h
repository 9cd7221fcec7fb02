#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "core/os/shared_library.h"

namespace gemmsmith {

// Looks for one of CUDA's libraries. It tries candidates until one is adopted, after which every call does nothing, and
// remembers why those that exist were passed over.
class LibrarySearch {
public:
    // Returns "" if it takes the library, and otherwise why not, in words that follow the library's path.
    using Adopt = std::function<std::string(const SharedLibrary&)>;

    // `names` are file names, in order of preference.
    LibrarySearch(std::vector<std::string> names, Adopt adopt) : names_(std::move(names)), adopt_(std::move(adopt)) {}

    void try_file_or_folder(const std::string& path);
    void try_folder(const std::filesystem::path& folder);
    void try_loaded() { try_names(SharedLibrary::find_loaded); }
    // The loader's own folders, and then a toolkit's.
    void try_system();

    // The reasons, in brackets after a space, or "".
    [[nodiscard]] std::string details() const { return refusals_.empty() ? "" : " (" + refusals_ + ")"; }

private:
    void try_file(const std::string& path);
    void try_names(SharedLibrary (*open)(const std::string&));
    void offer(const SharedLibrary& library);
    void refuse(const std::string& reason);

    std::vector<std::string> names_;
    Adopt adopt_;
    bool found_ = false;
    std::string refusals_;
};

}  // namespace gemmsmith
