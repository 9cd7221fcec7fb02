#include "cuda/cublaslt_library.h"

#include <algorithm>
#include <filesystem>
#include <optional>
#include <vector>

#include "core/environment.h"
#include "core/error.h"
#include "core/fork_safe.h"
#include "core/shared_library.h"
#include "cuda/driver.h"

namespace gemmsmith::cuda::cublaslt {
namespace {

namespace fs = std::filesystem;

constexpr int kOldestMajor = 12;
constexpr int kNewestMajor = 13;

struct Found {
    api::Functions functions;
    std::string path;
};

struct Folders {
    ForkSafeMutex mutex;
    std::vector<std::string> paths;
};

constinit Lazy<Found> found_library;

Folders& folders() {
    static constinit Lazy<Folders> value;
    return value.get([] { return Folders{}; });
}

std::vector<std::string> added_folders() {
    Folders& shared = folders();
    const std::lock_guard lock(shared.mutex);
    return shared.paths;
}

// A driver runs the libraries of its own major version and of older ones.
int newest_usable_major() {
    const int major = driver_version() / 1000;
    return major < kOldestMajor ? kNewestMajor : std::min(major, kNewestMajor);
}

// Tries candidates until one works, and remembers why those that exist were passed over.
class Search {
public:
    std::optional<Found> found;
    std::string refusals;

    void try_file(const std::string& path) {
        const SharedLibrary candidate = SharedLibrary::open(path);
        if (candidate.is_open()) {
            adopt(candidate);
        } else {
            refuse(candidate.problem());
        }
    }

    void try_folder(const fs::path& folder) {
        for (int major = newest_; major >= kOldestMajor && !found; --major) {
            std::error_code ignored;
            if (const fs::path path = folder / file_name(major); fs::exists(path, ignored)) {
                try_file(path);
            }
        }
    }

    void try_names(SharedLibrary (*open)(const std::string&)) {
        for (int major = newest_; major >= kOldestMajor && !found; --major) {
            if (const SharedLibrary candidate = open(file_name(major)); candidate.is_open()) {
                adopt(candidate);
            }
        }
    }

private:
    static std::string file_name(int major) { return concat("libcublasLt.so.", major); }

    void refuse(const std::string& reason) { refusals += (refusals.empty() ? "" : "; ") + reason; }

    void adopt(const SharedLibrary& candidate) {
        api::Functions functions;
        bool complete = true;
#define GEMMSMITH_BIND(result, name, ...) complete &= candidate.bind(functions.name, #name);
        GEMMSMITH_CUBLASLT_FUNCTIONS(GEMMSMITH_BIND)
#undef GEMMSMITH_BIND
        if (complete) {
            found = {.functions = functions, .path = candidate.path()};
        } else {
            refuse(concat(candidate.path(), " is not cuBLASLt"));
        }
    }

    int newest_ = newest_usable_major();
};

void search_everywhere(Search& search) {
    search.try_names(SharedLibrary::find_loaded);
    for (const std::string& folder : added_folders()) {
        search.try_folder(folder);
    }
    search.try_names(SharedLibrary::open);
    for (const fs::path toolkit :
         {environment_text("CUDA_HOME"), environment_text("CUDA_PATH"), std::string("/usr/local/cuda")}) {
        if (!toolkit.empty()) {
            search.try_folder(toolkit / "lib64");
            search.try_folder(toolkit / "lib");
        }
    }
}

// Throws Error with the problem alone.
Found find() {
    const std::string chosen = environment_text("GEMMSMITH_CUBLASLT");
    Search search;
    std::error_code ignored;
    if (chosen.empty()) {
        search_everywhere(search);
    } else if (fs::is_directory(chosen, ignored)) {
        search.try_folder(chosen);
    } else {
        search.try_file(chosen);
    }
    if (search.found) {
        return *search.found;
    }
    const std::string details = search.refusals.empty() ? "" : " (" + search.refusals + ")";
    if (!chosen.empty()) {
        fail(ErrorKind::kUnavailable, "GEMMSMITH_CUBLASLT is '", chosen, "', which gives no usable cuBLASLt", details);
    }
    fail(ErrorKind::kUnavailable, "no usable cuBLASLt was found", details);
}

std::string fix() {
    return concat("Run `pip install ", newest_usable_major() == kOldestMajor ? "nvidia-cublas-cu12" : "nvidia-cublas",
                  "` and leave GEMMSMITH_CUBLASLT unset, or set it to the path of libcublasLt.so.");
}

}  // namespace

void add_search_folder(const std::string& folder) {
    Folders& shared = folders();
    const std::lock_guard lock(shared.mutex);
    if (!folder.empty() && std::ranges::find(shared.paths, folder) == shared.paths.end()) {
        shared.paths.push_back(folder);
    }
}

const api::Functions& library() {
    try {
        return found_library.get(find).functions;
    } catch (const Error& error) {
        fail(error.kind(), error.what(), ". ", fix());
    }
}

Report report() try {
    const Found& found = found_library.get(find);
    const std::size_t version = found.functions.cublasLtGetVersion();
    return {.path = found.path, .version = concat(version / 10000, '.', version / 100 % 100, '.', version % 100)};
} catch (const Error& error) {
    return {.problem = error.what(), .fix = fix()};
}

}  // namespace gemmsmith::cuda::cublaslt
