// Sets the yield flags of the promotion's FFMAs in a compiled FP8 GEMM, which gains 4% to 20%.
//
// Each SASS instruction has a flag that yields the warp scheduler to another warp, and a yield drops the operand reuse
// cache. With no yields, a run of FFMAs holds up the next wgmma of another warpgroup. With too many, the FFMAs take
// register bandwidth that the tensor cores are waiting for. No compiler option sets the flag: ptxas 12.8 never yields
// in such a run, and 13.0 yields at every second instruction.
//
// The encoding is unpublished, and a wrong reuse flag would feed an instruction a stale operand. So only cubins of the
// NVRTC versions that have passed tests/python/test_cubin_patch.py on a GPU are patched.
#pragma once

#include <cstdint>
#include <span>

#include "jit/jit.h"

namespace gemmsmith::sm90 {

// A Hopper instruction has 128 bits.
struct Instruction {
    std::uint64_t low;
    std::uint64_t high;

    bool operator==(const Instruction&) const = default;
};

// Every `period`-th FFMA after a wgmma yields. The others get reuse flags for the operands that the next one reads too.
void space_yields(std::span<Instruction> code, int period);

// Applies space_yields to a whole cubin. It is empty for a period of 0, and under GEMMSMITH_NO_CUBIN_PATCH.
jit::CubinPatch yield_patch(int period);

}  // namespace gemmsmith::sm90
