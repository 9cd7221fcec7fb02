#include "core/os/library_search.h"

#include <algorithm>
#include <filesystem>

#include "core/os/environment.h"

namespace gemmsmith {
namespace {

namespace fs = std::filesystem;

struct Candidate {
    std::string name;
    bool only_if_loaded = false;
    bool should_open = false;  // it exists or the user named it, so a failure to open it is worth reporting
};

std::vector<Candidate> candidates_for(const LibraryQuery& query, const std::vector<std::string>& folders) {
    std::vector<Candidate> candidates;
    std::error_code ignored;
    const auto add_folder = [&](const fs::path& folder) {
        for (const std::string& name : query.names) {
            if (fs::exists(folder / name, ignored)) {
                candidates.push_back({.name = folder / name, .should_open = true});
            }
        }
    };
    if (fs::is_directory(query.chosen, ignored)) {
        add_folder(query.chosen);
        return candidates;
    }
    if (!query.chosen.empty()) {
        return {{.name = query.chosen, .should_open = true}};
    }
    std::ranges::for_each(folders, add_folder);
    for (const bool only_if_loaded : {true, false}) {
        for (const std::string& name : query.names) {
            candidates.push_back({.name = name, .only_if_loaded = only_if_loaded});
        }
    }
    if (query.prefers_loaded) {
        std::ranges::stable_partition(candidates, &Candidate::only_if_loaded);
    }
    for (const fs::path toolkit :
         {environment_path("CUDA_HOME"), environment_path("CUDA_PATH"), std::string("/usr/local/cuda")}) {
        if (!toolkit.empty()) {
            add_folder(toolkit / "lib64");
            add_folder(toolkit / "lib");
        }
    }
    return candidates;
}

}  // namespace

std::vector<std::string>& LibrarySearch::folders() {
    return folders_.get([] { return std::vector<std::string>{}; });
}

void LibrarySearch::add_folder(const std::string& folder) {
    const std::lock_guard lock(mutex_);
    if (!folder.empty() && std::ranges::find(folders(), folder) == folders().end()) {
        folders().push_back(folder);
    }
}

std::string LibrarySearch::find(const LibraryQuery& query) {
    const std::lock_guard lock(mutex_);
    std::string refusals;
    for (const Candidate& candidate : candidates_for(query, folders())) {
        const SharedLibrary library(candidate.name, candidate.only_if_loaded);
        std::string refusal = candidate.should_open ? library.problem() : "";
        if (library.is_open()) {
            const std::string reason = query.adopt(library);
            if (reason.empty()) {
                break;
            }
            refusal = library.path() + " " + reason;
        }
        if (refusals.find(refusal) == std::string::npos) {
            refusals += (refusals.empty() ? "" : "; ") + refusal;
        }
    }
    return refusals.empty() ? "" : " (" + refusals + ")";
}

}  // namespace gemmsmith
