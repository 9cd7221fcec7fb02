// Decides how often a warp that is scaling partial sums lets the other warps of its scheduler run.
//
// Each instruction has a flag that yields to another warp, and yielding forgets the operands that the warp has cached.
// With no yields, a run of multiply-adds holds up the next wgmma of another warpgroup. With too many, it reads
// registers that the tensor cores are waiting for. No compiler option sets the flag: ptxas 12.8 never yields in such a
// run, and 13.0 yields at every second instruction. So the flags are set in the cubin.
//
// The encoding is unpublished, and a wrong reuse flag would feed an instruction a stale operand. So only cubins of the
// NVRTC versions that have passed tests/python/test_cubin_patch.py on a GPU are patched.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "jit/nvrtc.h"

namespace gemmsmith::jit {

// One of Hopper's.
struct Instruction {
    std::uint64_t low;
    std::uint64_t high;

    bool operator==(const Instruction&) const = default;
};

// Every `period`-th multiply-add after a wgmma yields. The others keep the operands that the next one reads too.
void space_yields(std::span<Instruction> code, int period);

// A line for the source of a Hopper kernel. As part of the source, it is part of the cache's key.
std::string yield_request(int period);

// What that line asks for. 0 if the source has none, or under GEMMSMITH_NO_CUBIN_PATCH.
int yield_period(std::string_view source);

bool knows_encoding_of(CompilerVersion compiler);

// Applies space_yields to all the code. A period of 0 changes nothing.
void patch_yields(std::string& cubin, int period);

}  // namespace gemmsmith::jit
