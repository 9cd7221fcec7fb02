#include "core/os/library_search.h"

#include <algorithm>
#include <filesystem>

#include "core/error.h"
#include "core/os/environment.h"

namespace gemmsmith {
namespace {

namespace fs = std::filesystem;

struct Candidate {
    std::string name;
    bool only_if_loaded = false;
    bool should_open = false;  // it exists or the user named it, so a failure to open it is worth reporting
};

std::vector<Candidate> candidates_for(const LibraryQuery& query, const std::string& chosen,
                                      const std::vector<std::string>& folders) {
    std::vector<Candidate> candidates;
    std::error_code ignored;
    const auto add_folder = [&](const fs::path& folder) {
        for (const std::string& name : query.names) {
            if (fs::exists(folder / name, ignored)) {
                candidates.push_back({.name = folder / name, .should_open = true});
            }
        }
    };
    if (fs::is_directory(chosen, ignored)) {
        add_folder(chosen);
        return candidates;
    }
    if (!chosen.empty()) {
        return {{.name = chosen, .should_open = true}};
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

void LibrarySearch::add_folder(const std::string& folder) {
    const std::lock_guard lock(mutex_);
    if (!folder.empty() && std::ranges::find(folders(), folder) == folders().end()) {
        folders().push_back(folder);
    }
}

void LibrarySearch::find(const LibraryQuery& query) {
    const std::lock_guard lock(mutex_);
    const std::string chosen = environment_path(query.variable);
    std::string refusals;
    for (const Candidate& candidate : candidates_for(query, chosen, folders())) {
        const SharedLibrary library(candidate.name, candidate.only_if_loaded);
        std::string refusal = candidate.should_open ? library.problem() : "";
        if (library.is_open()) {
            const std::string reason = query.adopt(library);
            if (reason.empty()) {
                return;
            }
            refusal = library.path() + " " + reason;
        }
        if (refusals.find(refusal) == std::string::npos) {
            refusals += (refusals.empty() ? "" : "; ") + refusal;
        }
    }
    const std::string details = refusals.empty() ? "" : " (" + refusals + ")";
    if (chosen.empty()) {
        fail(ErrorKind::kUnavailable, "no usable ", query.title, query.role, " was found", details);
    }
    fail(ErrorKind::kUnavailable, query.variable, " is '", chosen, "', which gives no usable ", query.title, details);
}

}  // namespace gemmsmith
