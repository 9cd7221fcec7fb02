// Turns kernel source into a cubin, through the disk cache. Needs no GPU. Safe under threads and after a fork.
#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "jit/nvrtc.h"

namespace gemmsmith::jit {

// An edit of the cubin that NVRTC has made, before it is cached.
struct CubinPatch {
    std::string key;  // joins the cache key, so it must change whenever the effect of `apply` does
    std::function<void(std::string& cubin, CompilerVersion compiler)> apply;  // empty for no edit
};

struct KernelSource {
    std::string name;  // of the extern "C" kernel that `text` defines
    std::string text;  // may include any embedded header, by its path from the root: "kernels/sm90/gemm/gemm.cuh"
    bool has_dynamic_shared_memory = false;  // and no static, so a launch may ask for all that a CTA can have
    int entry_registers = 0;  // for `setmaxnreg`: a cubin whose threads start with another number is refused
    CubinPatch patch;
    bool needs_l1 = false;  // as for cuda::Kernel
};

struct Binary {
    std::string cubin;
    std::string file;       // the cache entry, or "" when no folder could be written
    bool compiled = false;  // false on a cache hit
};

// `target` is such as "sm_90a". Under GEMMSMITH_NO_COMPILE, or with no NVRTC, it takes the newest cached cubin that
// the driver can load, whichever NVRTC made it, and a miss throws Error.
Binary find_or_compile(const KernelSource& source, std::string_view target);

}  // namespace gemmsmith::jit
