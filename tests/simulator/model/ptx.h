// A PTX kernel, parsed. Every name is resolved, but an instruction gets its meaning only when it first runs.
#pragma once

#include <functional>
#include <optional>
#include <string_view>
#include <vector>

#include "base.h"

namespace simulator {

struct Warp;

// A register's index in a warp, or the complement of a constant's index in the kernel. Labels are constants too.
using Register = int;
constexpr Register kSink = 0;  // `_`
constexpr Register kZero = ~0;
constexpr Register kAllOnes = ~1;

constexpr u32 kFirstSharedAddress = 1024;  // the GPU keeps what lies below it

struct Operand {
    Register value = kZero;       // of an address, the base. Of `{a, b}` or `a|b`, the first
    std::vector<Register> items;  // all of those, or just `value`. Of an address, the coordinates
    i64 offset = 0;
    bool is_address = false;
    bool negated = false;
    bool is_predicate = false;
};

using Action = std::function<void(Warp&)>;

struct Instruction {
    std::string text;
    std::string opcode;  // with its modifiers
    std::optional<Operand> guard;
    std::vector<Operand> operands;
    int source_line = -1;
    bool may_read_anything = false;  // see Launch::tolerated_reads

    Action action;                    // these three are set by decode()
    std::optional<Register> members;  // the mask of the lanes that must run it together
    bool needs_whole_warp = false;
};

struct SourceLine {
    int file;
    int line;
    int inlined_at;  // another SourceLine, or -1
};

// A register that is set as a warp starts: a special register, or with no name the address of a shared variable.
struct Preset {
    Register target;
    std::string name;
    u32 shared_address = 0;
};

struct Parameter {
    u32 offset;
    u32 bytes;
};

struct Kernel {
    std::string name;
    int capability = 0;  // 90 for sm_90a
    std::vector<Instruction> code;
    int start = 0;
    int registers = 1;
    bool has_wgmma = false;
    std::vector<Lanes> constants;
    std::vector<Preset> presets;
    std::optional<Register> timer;  // every clock reads the same
    std::vector<Parameter> parameters;
    u32 parameter_bytes = 0;
    u32 local_bytes = 0;
    u32 dynamic_shared_address = kFirstSharedAddress;
    std::vector<std::vector<u8>> variables;  // in global and constant memory
    int max_threads = 1024;
    int min_ctas_per_sm = 0;  // 0 if __launch_bounds__ gives none
    int max_registers = 0;
    std::vector<std::string> files;
    std::vector<SourceLine> source_lines;

    // The most that the launch bounds allow, which is what ptxas gives a kernel that uses `setmaxnreg`.
    [[nodiscard]] int entry_registers() const;

    // The instruction's source line and those that it was inlined into, each as `file:line`.
    [[nodiscard]] std::vector<std::string> places_of(int pc) const;

    // The instruction, and on further lines its places.
    [[nodiscard]] std::string describe(int pc) const;
};

// The text must hold one kernel, and any functions that it calls, without recursion.
Kernel parse(std::string_view text);

}  // namespace simulator
