#include "core/os/library_search.h"

#include "core/os/environment.h"

namespace gemmsmith {

namespace fs = std::filesystem;

void LibrarySearch::try_file_or_folder(const std::string& path) {
    if (std::error_code ignored; fs::is_directory(path, ignored)) {
        try_folder(path);
    } else {
        try_file(path);
    }
}

void LibrarySearch::try_folder(const fs::path& folder) {
    for (const std::string& name : names_) {
        if (std::error_code ignored; fs::exists(folder / name, ignored)) {
            try_file(folder / name);
        }
    }
}

void LibrarySearch::try_system() {
    try_names(SharedLibrary::open);
    for (const fs::path toolkit :
         {environment_path("CUDA_HOME"), environment_path("CUDA_PATH"), std::string("/usr/local/cuda")}) {
        if (!toolkit.empty()) {
            try_folder(toolkit / "lib64");
            try_folder(toolkit / "lib");
        }
    }
}

void LibrarySearch::try_file(const std::string& path) {
    if (found_) {
        return;
    }
    const SharedLibrary library = SharedLibrary::open(path);
    if (library.is_open()) {
        offer(library);
    } else {
        refuse(library.problem());
    }
}

void LibrarySearch::try_names(SharedLibrary (*open)(const std::string&)) {
    for (const std::string& name : names_) {
        if (found_) {
            return;
        }
        if (const SharedLibrary library = open(name); library.is_open()) {
            offer(library);
        }
    }
}

void LibrarySearch::offer(const SharedLibrary& library) {
    const std::string reason = adopt_(library);
    found_ = reason.empty();
    if (!found_) {
        refuse(library.path() + " " + reason);
    }
}

void LibrarySearch::refuse(const std::string& reason) {
    if (refusals_.find(reason) == std::string::npos) {
        refusals_ += (refusals_.empty() ? "" : "; ") + reason;
    }
}

}  // namespace gemmsmith
