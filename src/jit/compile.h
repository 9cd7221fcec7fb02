#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "jit/jit.h"
#include "jit/nvrtc.h"

namespace gemmsmith::jit {

struct Compilation {
    std::string cubin;
    std::string log;  // warnings, and ptxas's report of registers, spills and serialised wgmma
};

// Always runs NVRTC, and neither reads nor writes the cache. Threads compile in parallel.
Compilation compile(const KernelSource& source, std::string_view target);

// Throws Error if `compiler` is too old for the kernels of `target`.
void require_knowledge_of(std::string_view target, const Nvrtc& compiler);

// The options that decide the cubin. Throws Error unless `target` has a target's form.
std::vector<std::string> compile_options(std::string_view target);

}  // namespace gemmsmith::jit
