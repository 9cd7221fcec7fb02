// Finds NVRTC on first use. The search ends at the first library whose cubins the driver, if there is one, can load:
//
//   1. GEMMSMITH_NVRTC, a file or a folder. When it is set, nothing else is tried.
//   2. The folders given to add_search_folder, in that order.
//   3. A library that the process has loaded, then the loader's path.
//   4. The toolkits at CUDA_HOME, CUDA_PATH and /usr/local/cuda.
#pragma once

#include <compare>
#include <iosfwd>
#include <string>

#include "core/os/shared_library.h"
#include "jit/nvrtc_api.h"

namespace gemmsmith::jit {

struct CompilerVersion {
    int major = 0;
    int minor = 0;

    auto operator<=>(const CompilerVersion&) const = default;
};

std::ostream& operator<<(std::ostream& out, CompilerVersion version);  // "12.8"

// A driver loads the cubins of its own major version and of older ones. With no driver, any version will do.
bool driver_accepts(CompilerVersion version);

// Touches no file. It has no effect once NVRTC has been found.
void add_search_folder(const std::string& folder);

struct Nvrtc : api::Functions {
    std::string path;
    CompilerVersion version;
};

// Throws Error, with the report's problem and fix, when there is none. The next call then searches again.
const Nvrtc& nvrtc();

// Searches if it has not yet found one. It reports a failure and does not throw.
LibraryReport nvrtc_report();

}  // namespace gemmsmith::jit
