#include "cuda/cublaslt_library.h"

#include <algorithm>
#include <vector>

#include "core/error.h"
#include "core/os/fork_safe.h"
#include "core/os/library_search.h"
#include "cuda/driver.h"

namespace gemmsmith::cuda::cublaslt {
namespace {

constexpr int kOldestMajor = 12;
constexpr int kNewestMajor = 13;

struct Found {
    api::Functions functions;
    std::string path;
};

constinit LibrarySearch search;
constinit Lazy<Found> found_library;

// A driver runs the libraries of its own major version and of older ones.
int newest_usable_major() {
    const int major = driver_version() / 1000;
    return major < kOldestMajor ? kNewestMajor : std::min(major, kNewestMajor);
}

std::vector<std::string> usable_names() {
    std::vector<std::string> names;
    for (int major = newest_usable_major(); major >= kOldestMajor; --major) {
        names.push_back(concat("libcublasLt.so.", major));
    }
    return names;
}

std::string adopt(const SharedLibrary& candidate, Found& found) {
    found.path = candidate.path();
    bool complete = true;
#define GEMMSMITH_BIND(result, name, ...) complete &= candidate.bind(found.functions.name, #name);
    GEMMSMITH_CUBLASLT_FUNCTIONS(GEMMSMITH_BIND)
#undef GEMMSMITH_BIND
    return complete ? "" : "is not cuBLASLt";
}

// Its Error lacks the fix, which the callers add.
Found find() {
    Found found;
    search.find({.title = "cuBLASLt",
                 .variable = "GEMMSMITH_CUBLASLT",
                 .names = usable_names(),
                 .prefers_loaded = true,
                 .adopt = [&](const SharedLibrary& candidate) { return adopt(candidate, found); }});
    return found;
}

std::string fix() {
    return concat("Run `pip install ", newest_usable_major() == kOldestMajor ? "nvidia-cublas-cu12" : "nvidia-cublas",
                  "` and leave GEMMSMITH_CUBLASLT unset, or set it to the path of libcublasLt.so.");
}

}  // namespace

void add_search_folder(const std::string& folder) {
    search.add_folder(folder);
}

const api::Functions& library() {
    try {
        return found_library.get(find).functions;
    } catch (const Error& error) {
        fail(error.kind(), error.what(), ". ", fix());
    }
}

LibraryReport report() try {
    const Found& found = found_library.get(find);
    const std::size_t version = found.functions.cublasLtGetVersion();
    return {.path = found.path, .version = concat(version / 10000, '.', version / 100 % 100, '.', version % 100)};
} catch (const Error& error) {
    return {.problem = error.what(), .fix = fix()};
}

}  // namespace gemmsmith::cuda::cublaslt
