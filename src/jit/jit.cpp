#include "jit/jit.h"

#include <algorithm>
#include <chrono>
#include <thread>

#include "core/error.h"
#include "core/os/environment.h"
#include "core/os/fork_safe.h"
#include "jit/cache.h"
#include "jit/cache_folders.h"
#include "jit/compile.h"
#include "jit/files.h"
#include "jit/nvrtc.h"

namespace gemmsmith::jit {
namespace {

using Folders = std::vector<Folder>;

constexpr std::chrono::milliseconds kPollInterval{10};
// A compile takes about a second. After this long its process is taken to be stopped, and we compile too.
constexpr std::chrono::seconds kLongestWait{10};

Binary compile_and_store(const KernelSource& source, std::string_view target, const Folders& folders,
                         const EntryName& name) {
    std::string cubin = compile(source, target).cubin;
    std::string file = write_entry(folders, name, cubin);
    return {.cubin = std::move(cubin), .file = std::move(file), .compiled = true};
}

// Of all the threads and processes that miss the same entry, one compiles it while the others wait.
Binary compile_once(const KernelSource& source, std::string_view target, const Folders& folders,
                    const EntryName& name) {
    const auto writable = std::ranges::find_if(folders, make_writable_folder);
    if (writable == folders.end()) {
        return compile_and_store(source, target, folders, name);
    }
    const auto deadline = std::chrono::steady_clock::now() + kLongestWait;
    for (;; std::this_thread::sleep_for(kPollInterval)) {
        const DelayFork delay;
        const FileLock lock(writable->path + '/' + name.file_name());
        if (std::optional<Binary> binary = read_entry(folders, name)) {
            return std::move(*binary);
        }
        if (!lock.held_by_another() || std::chrono::steady_clock::now() > deadline) {
            return compile_and_store(source, target, folders, name);
        }
    }
}

// When we cannot compile, the work of any compiler will do. `obstacle` is the sentence that says why we cannot.
Binary find_from_any_compiler(const KernelSource& source, std::string_view target, const Folders& folders,
                              const std::string& stem, const std::string& obstacle) {
    std::string passed_over;
    for (const CompilerVersion version : cached_versions(folders, stem)) {
        if (!driver_accepts(version)) {
            passed_over = concat(" The copy from NVRTC ", version,
                                 " is too new for this driver: warm up with an older NVRTC, or update the driver.");
        } else if (std::optional<Binary> binary = read_entry(folders, {.stem = stem, .compiler = version})) {
            return std::move(*binary);
        } else {
            passed_over = concat(" The copy from NVRTC ", version, " is damaged, unreadable or another user's.");
        }
    }
    std::string searched;
    for (const Folder& folder : folders) {
        searched += (searched.empty() ? "" : ":") + folder.path;
    }
    fail(ErrorKind::kUnavailable, "the kernel ", source.name, " for ", target, " is not in the cache (",
         searched.empty() ? "GEMMSMITH_CACHE_DIR is unset" : searched, "), and ", obstacle, passed_over);
}

}  // namespace

Binary find_or_compile(const KernelSource& source, std::string_view target) {
    const std::string stem = entry_stem(source, target);
    const Folders folders = cache_folders();
    if (environment_flag("GEMMSMITH_NO_COMPILE")) {
        return find_from_any_compiler(source, target, folders, stem,
                                      concat("GEMMSMITH_NO_COMPILE forbids compiling it. Unset that, for good or for a "
                                             "run of `gemmsmith warmup --arch ",
                                             target, "`."));
    }
    if (const LibraryReport compiler = nvrtc_report(); !compiler.problem.empty()) {
        return find_from_any_compiler(source, target, folders, stem, concat(compiler.problem, ". ", compiler.fix));
    }
    const EntryName name = {.stem = stem, .compiler = nvrtc().version};
    if (std::optional<Binary> binary = read_entry(folders, name)) {
        return std::move(*binary);
    }
    return compile_once(source, target, folders, name);
}

}  // namespace gemmsmith::jit
