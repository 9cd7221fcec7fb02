#include "backends/sm90/cubin_patch.h"

#include <elf.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <vector>

#include "core/error.h"
#include "core/os/environment.h"

namespace gemmsmith::sm90 {
namespace {

constexpr std::array<jit::CompilerVersion, 3> kTestedCompilers = {{{12, 8}, {13, 0}, {13, 2}}};

// The scheduling flags, in an instruction's high word.
constexpr int kStallShift = 41;  // four bits: the cycles until the next instruction may issue
constexpr std::uint64_t kDoesNotYield = std::uint64_t{1} << 45;
constexpr int kReuseShift = 58;  // a bit for each source, which the disassembler prints as .reuse

constexpr std::uint8_t kZeroRegister = 255;

bool is_fp8_wgmma(const Instruction& instruction) {
    return (instruction.low & 0x1ff) == 0x1f3;
}

// An FFMA of three registers, with no predicate.
bool is_ffma(const Instruction& instruction) {
    return (instruction.low & 0xffff) == 0x7223;
}

bool issues_at_once(const Instruction& instruction) {
    return (instruction.high >> kStallShift & 0xf) == 1;
}

std::uint8_t target_of(const Instruction& instruction) {
    return static_cast<std::uint8_t>(instruction.low >> 16);
}

std::array<std::uint8_t, 3> sources_of(const Instruction& instruction) {
    return {static_cast<std::uint8_t>(instruction.low >> 24), static_cast<std::uint8_t>(instruction.low >> 32),
            static_cast<std::uint8_t>(instruction.high)};
}

// A source that the instruction overwrites would be stale in the reuse cache.
std::uint64_t reuse_flags(const Instruction& instruction, const Instruction& next) {
    const auto sources = sources_of(instruction);
    std::uint64_t flags = 0;
    for (std::size_t slot = 0; slot < sources.size(); ++slot) {
        const std::uint8_t source = sources.at(slot);
        if (source == sources_of(next).at(slot) && source != target_of(instruction) && source != kZeroRegister) {
            flags |= std::uint64_t{1} << (kReuseShift + slot);
        }
    }
    return flags;
}

std::span<char> bytes_at(std::string& cubin, std::size_t offset, std::size_t count) {
    if (offset > cubin.size() || count > cubin.size() - offset) {
        fail(ErrorKind::kInternal, "NVRTC's cubin of ", cubin.size(), " bytes refers to ", count, " at ", offset, ".");
    }
    return {cubin.data() + offset, count};
}

template <typename Header>
Header header_at(std::string& cubin, std::size_t offset) {
    Header header{};
    std::memcpy(&header, bytes_at(cubin, offset, sizeof(Header)).data(), sizeof(Header));
    return header;
}

void patch_yields(std::string& cubin, int period) {
    const auto file = header_at<Elf64_Ehdr>(cubin, 0);
    for (std::size_t index = 0; index < file.e_shnum; ++index) {
        const auto section = header_at<Elf64_Shdr>(cubin, file.e_shoff + index * file.e_shentsize);
        if ((section.sh_flags & SHF_EXECINSTR) == 0) {
            continue;
        }
        const std::span<char> bytes = bytes_at(cubin, section.sh_offset, section.sh_size);
        std::vector<Instruction> code(bytes.size() / sizeof(Instruction));
        std::memcpy(code.data(), bytes.data(), code.size() * sizeof(Instruction));
        space_yields(code, period);
        std::memcpy(bytes.data(), code.data(), code.size() * sizeof(Instruction));
    }
}

}  // namespace

void space_yields(std::span<Instruction> code, int period) {
    int count = 0;
    for (std::size_t index = 0; index + 1 < code.size(); ++index) {
        Instruction& instruction = code[index];
        const Instruction& next = code[index + 1];
        if (is_fp8_wgmma(instruction)) {
            count = 0;
        } else if (is_ffma(instruction) && is_ffma(next) && issues_at_once(instruction)) {
            instruction.high &= ~(kDoesNotYield | std::uint64_t{0b111} << kReuseShift);
            if (++count % period != 0) {
                instruction.high |= kDoesNotYield | reuse_flags(instruction, next);
            }
        }
    }
}

jit::CubinPatch yield_patch(int period) {
    if (period == 0 || environment_flag("GEMMSMITH_NO_CUBIN_PATCH")) {
        return {};
    }
    // The build defines the macro as the hash of this file, so no cubin of an older patcher is found in the cache.
    return {.key = concat(GEMMSMITH_PATCHER_HASH, " period ", period),
            .apply = [period](std::string& cubin, jit::CompilerVersion compiler) {
                if (std::ranges::find(kTestedCompilers, compiler) != kTestedCompilers.end()) {
                    patch_yields(cubin, period);
                }
            }};
}

}  // namespace gemmsmith::sm90
