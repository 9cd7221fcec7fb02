// The source that NVRTC compiles for a kernel: an extern "C" entry point that calls a device function of kernels/.
#pragma once

#include <array>
#include <string>

#include "core/error.h"
#include "jit/jit.h"
#include "kernels/common/dtype.h"
#include "launch/fields.h"

namespace gemmsmith::launch {

// A floating-point type as PTX and the kernels' names spell it.
inline const char* ptx_name(DType type) {
    constexpr std::array kNames = {"e4m3", "e5m2", "bf16", "f16", "f32"};
    return kNames.at(static_cast<std::size_t>(type));
}

struct EntryPoint {
    std::string name;         // only a GEMM's own kernel has "gemm" in it, so that a profile can be searched for that
    std::string header;       // "kernels/sm90/gemm/gemm.cuh"
    std::string definitions;  // what `function` refers to, such as define_config(config)
    std::string function;     // "sm90::gemm<kConfig, Mma>"
    std::string params;       // the type of the kernel's one parameter
    int threads = 0;          // __launch_bounds__; 0 leaves a bound out
    int ctas_per_sm = 0;
    bool has_dynamic_shared_memory = false;  // these three are jit::KernelSource's
    int entry_registers = 0;
    jit::CubinPatch patch;
};

inline jit::KernelSource write_source(const EntryPoint& entry) {
    const std::string ctas = entry.ctas_per_sm > 0 ? concat(", ", entry.ctas_per_sm) : "";
    const std::string bounds = entry.threads > 0 ? concat(" __launch_bounds__(", entry.threads, ctas, ")") : "";
    return {.name = entry.name,
            .text = concat("#include \"", entry.header, "\"\nusing namespace gemmsmith;\n\n", entry.definitions,
                           "extern \"C\" __global__", bounds, "\nvoid ", entry.name, "(const __grid_constant__ ",
                           entry.params, " params) {\n    ", entry.function, "(params);\n}\n"),
            .has_dynamic_shared_memory = entry.has_dynamic_shared_memory,
            .entry_registers = entry.entry_registers,
            .patch = entry.patch};
}

}  // namespace gemmsmith::launch
