#include "jit/nvrtc.h"

#include <algorithm>
#include <array>
#include <filesystem>
#include <optional>
#include <vector>

#include "core/environment.h"
#include "core/error.h"
#include "core/fork_safe.h"
#include "core/shared_library.h"
#include "cuda/driver.h"

namespace gemmsmith::jit {
namespace {

namespace fs = std::filesystem;

constexpr std::array kMajorVersions = {13, 12};  // in order of preference

struct State {
    ForkSafeMutex mutex;
    std::vector<std::string> folders;
    std::optional<Nvrtc> found;
};

State& state() {
    static constinit Lazy<State> value;
    return value.get([] { return State{}; });
}

std::string library_name(int major) {
    return concat("libnvrtc.so.", major);
}

// NVRTC opens its builtins by name at its first compile, and the loader may not know their folder.
void load_builtins(const Nvrtc& compiler) {
    const std::string name = concat("libnvrtc-builtins.so.", compiler.version);
    std::error_code ignored;
    for (const fs::path& path : {fs::path(compiler.path), fs::canonical(compiler.path, ignored)}) {
        if (SharedLibrary::open(path.parent_path() / name).is_open()) {
            return;
        }
    }
}

// Tries candidates until one works, and remembers why those that exist were passed over.
class Search {
public:
    std::optional<Nvrtc> found;
    std::string refusals;

    void try_file(const std::string& path) {
        if (found) {
            return;
        }
        const SharedLibrary library = SharedLibrary::open(path);
        if (library.is_open()) {
            adopt(library);
        } else {
            refuse(library.problem());
        }
    }

    void try_folder(const fs::path& folder) {
        for (const int major : kMajorVersions) {
            const fs::path path = folder / library_name(major);
            std::error_code ignored;
            if (!found && fs::exists(path, ignored)) {
                try_file(path);
            }
        }
    }

    void try_names(SharedLibrary (*open)(const std::string&)) {
        for (const int major : kMajorVersions) {
            if (!found) {
                adopt(open(library_name(major)));
            }
        }
    }

private:
    void refuse(const std::string& reason) {
        if (refusals.find(reason) == std::string::npos) {
            refusals += (refusals.empty() ? "" : "; ") + reason;
        }
    }

    void adopt(const SharedLibrary& library) {
        if (!library.is_open()) {
            return;
        }
        Nvrtc compiler;
        compiler.path = library.path();
        bool complete = true;
#define GEMMSMITH_BIND(result, name, ...) complete &= library.bind(compiler.name, #name);
        GEMMSMITH_NVRTC_FUNCTIONS(GEMMSMITH_BIND)
#undef GEMMSMITH_BIND
        if (!complete || compiler.nvrtcVersion(&compiler.version.major, &compiler.version.minor) != api::kSuccess) {
            refuse(concat(compiler.path, " is not NVRTC"));
        } else if (compiler.version.major < kMajorVersions.back()) {
            refuse(concat(compiler.path, " is version ", compiler.version, ", but 12.0 is needed"));
        } else if (!driver_accepts(compiler.version)) {
            refuse(concat(compiler.path, " is version ", compiler.version, ", too new for a CUDA ",
                          cuda::driver_version() / 1000, " driver"));
        } else {
            load_builtins(compiler);
            found = std::move(compiler);
        }
    }
};

void search_everywhere(Search& search, const std::vector<std::string>& folders) {
    for (const std::string& folder : folders) {
        search.try_folder(folder);
    }
    search.try_names(SharedLibrary::find_loaded);
    search.try_names(SharedLibrary::open);
    for (const fs::path toolkit :
         {environment_text("CUDA_HOME"), environment_text("CUDA_PATH"), std::string("/usr/local/cuda")}) {
        if (!toolkit.empty()) {
            search.try_folder(toolkit / "lib64");
            search.try_folder(toolkit / "lib");
        }
    }
}

NvrtcReport report_failure(const std::string& chosen, const std::string& refusals) {
    const std::string details = refusals.empty() ? "" : " (" + refusals + ")";
    const char* package = driver_accepts({.major = 13}) ? "nvidia-cuda-nvrtc" : "nvidia-cuda-nvrtc-cu12";
    if (!chosen.empty()) {
        return {.problem = concat("GEMMSMITH_NVRTC is '", chosen, "', which gives no usable NVRTC", details),
                .fix = concat("Set it to the path of libnvrtc.so, which `pip install ", package,
                              "` provides, or unset it.")};
    }
    return {.problem = concat("no usable NVRTC, the compiler for the GPU kernels, was found", details),
            .fix = concat("Run `pip install ", package, "`, or set GEMMSMITH_NVRTC to the path of libnvrtc.so.")};
}

}  // namespace

std::ostream& operator<<(std::ostream& out, CompilerVersion version) {
    return out << version.major << '.' << version.minor;
}

bool driver_accepts(CompilerVersion version) {
    // A driver that is too old for us is reported when it is used, and need not stop a warm-up.
    const int driver = cuda::driver_version();
    return driver < cuda::api::kVersion || version.major <= driver / 1000;
}

void add_search_folder(const std::string& folder) {
    State& shared = state();
    const std::lock_guard lock(shared.mutex);
    if (!folder.empty() && std::ranges::find(shared.folders, folder) == shared.folders.end()) {
        shared.folders.push_back(folder);
    }
}

NvrtcReport nvrtc_report() {
    State& shared = state();
    const std::lock_guard lock(shared.mutex);
    if (!shared.found) {
        const std::string chosen = environment_text("GEMMSMITH_NVRTC");
        Search search;
        std::error_code ignored;
        if (chosen.empty()) {
            search_everywhere(search, shared.folders);
        } else if (fs::is_directory(chosen, ignored)) {
            search.try_folder(chosen);
        } else {
            search.try_file(chosen);
        }
        if (!search.found) {
            return report_failure(chosen, search.refusals);
        }
        shared.found = std::move(search.found);
    }
    return {.path = shared.found->path, .version = shared.found->version};
}

const Nvrtc& nvrtc() {
    const NvrtcReport report = nvrtc_report();
    if (!report.problem.empty()) {
        fail(ErrorKind::kUnavailable, report.problem, ". ", report.fix);
    }
    return *state().found;
}

}  // namespace gemmsmith::jit
