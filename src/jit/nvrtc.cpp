#include "jit/nvrtc.h"

#include <filesystem>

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

constinit LibrarySearch search;
constinit Lazy<Nvrtc> found_compiler;

// NVRTC opens its builtins by name at its first compile, and the loader may not know their folder.
void load_builtins(const Nvrtc& compiler) {
    const std::string name = concat("libnvrtc-builtins.so.", compiler.version);
    std::error_code ignored;
    for (const fs::path& path : {fs::path(compiler.path), fs::canonical(compiler.path, ignored)}) {
        if (SharedLibrary(path.parent_path() / name).is_open()) {
            return;
        }
    }
}

std::string adopt(const SharedLibrary& library, Nvrtc& compiler) {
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
    return "";
}

// Its Error lacks the fix, which the callers add.
Nvrtc find() {
    Nvrtc compiler;
    search.find({.title = "NVRTC",
                 .role = ", the compiler for the GPU kernels,",
                 .variable = "GEMMSMITH_NVRTC",
                 .names = {"libnvrtc.so.13", "libnvrtc.so.12"},
                 .adopt = [&](const SharedLibrary& library) { return adopt(library, compiler); }});
    return compiler;
}

std::string fix() {
    const char* package = driver_accepts({.major = 13}) ? "nvidia-cuda-nvrtc" : "nvidia-cuda-nvrtc-cu12";
    if (environment_text("GEMMSMITH_NVRTC").empty()) {
        return concat("Run `pip install ", package, "`, or set GEMMSMITH_NVRTC to the path of libnvrtc.so.");
    }
    return concat("Set it to the path of libnvrtc.so, which `pip install ", package, "` provides, or unset it.");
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
    search.add_folder(folder);
}

LibraryReport nvrtc_report() try {
    const Nvrtc& compiler = found_compiler.get(find);
    return {.path = compiler.path, .version = concat(compiler.version)};
} catch (const Error& error) {
    return {.problem = error.what(), .fix = fix()};
}

const Nvrtc& nvrtc() {
    try {
        return found_compiler.get(find);
    } catch (const Error& error) {
        fail(error.kind(), error.what(), ". ", fix());
    }
}

}  // namespace gemmsmith::jit
