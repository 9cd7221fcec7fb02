#include "jit/nvrtc.h"

#include <algorithm>
#include <filesystem>
#include <optional>
#include <vector>

#include "core/error.h"
#include "core/os/environment.h"
#include "core/os/fork_safe.h"
#include "core/os/library_search.h"
#include "cuda/driver.h"

namespace gemmsmith::jit {
namespace {

namespace fs = std::filesystem;

// 12.0 aborts the process on a template argument of class type.
constexpr CompilerVersion kOldest = {.major = 12, .minor = 1};

struct State {
    ForkSafeMutex mutex;
    std::vector<std::string> folders;
    std::optional<Nvrtc> found;
};

State& state() {
    static constinit Lazy<State> value;
    return value.get([] { return State{}; });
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

std::string adopt(const SharedLibrary& library, std::optional<Nvrtc>& found) {
    Nvrtc compiler;
    compiler.path = library.path();
    bool complete = true;
#define GEMMSMITH_BIND(result, name, ...) complete &= library.bind(compiler.name, #name);
    GEMMSMITH_NVRTC_FUNCTIONS(GEMMSMITH_BIND)
#undef GEMMSMITH_BIND
    if (!complete || compiler.nvrtcVersion(&compiler.version.major, &compiler.version.minor) != api::kSuccess) {
        return "is not NVRTC";
    }
    if (compiler.version < kOldest) {
        return concat("is version ", compiler.version, ", but ", kOldest, " is needed");
    }
    if (!driver_accepts(compiler.version)) {
        return concat("is version ", compiler.version, ", too new for a CUDA ", cuda::driver_version() / 1000,
                      " driver");
    }
    load_builtins(compiler);
    found = std::move(compiler);
    return "";
}

NvrtcReport report_failure(const std::string& chosen, const std::string& details) {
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
        const std::string chosen = environment_path("GEMMSMITH_NVRTC");
        LibrarySearch search({"libnvrtc.so.13", "libnvrtc.so.12"},
                             [&](const SharedLibrary& library) { return adopt(library, shared.found); });
        if (chosen.empty()) {
            for (const std::string& folder : shared.folders) {
                search.try_folder(folder);
            }
            search.try_loaded();
            search.try_system();
        } else {
            search.try_file_or_folder(chosen);
        }
        if (!shared.found) {
            return report_failure(chosen, search.details());
        }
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
