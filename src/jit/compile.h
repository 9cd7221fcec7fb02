#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "jit/jit.h"
#include "jit/nvrtc.h"

namespace gemmsmith::jit {

struct Compilation {
    std::string cubin;
    std::string log;  // warnings, and ptxas's account of registers, spills and serialised wgmma
};

// Always runs NVRTC, and neither reads nor writes the cache. Threads compile in parallel.
Compilation compile(const KernelSource& source, std::string_view target);

// A line for the source of a kernel that uses `setmaxnreg`. `compile` then refuses a cubin whose threads start with
// another number of registers.
std::string entry_registers_line(int count);

// Throws Error if `compiler` is too old for the kernels of `target`.
void require_knowledge_of(std::string_view target, const Nvrtc& compiler);

// The options that decide the cubin. Throws Error unless `target` has a target's form.
std::vector<std::string> compile_options(std::string_view target);

}  // namespace gemmsmith::jit
