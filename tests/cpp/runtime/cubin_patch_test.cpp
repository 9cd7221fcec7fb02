// The scheduling flags that are set in a cubin.
#include "backends/sm90/cubin_patch.h"

#include <cstring>
#include <set>
#include <vector>

#include "backends/sm90/source.h"
#include "jit/cache.h"
#include "jit/files.h"
#include "support.h"

namespace gemmsmith::test {
namespace {

using sm90::Instruction;

constexpr std::uint64_t kStallOfOne = std::uint64_t{1} << 41;
constexpr std::uint64_t kDoesNotYield = std::uint64_t{1} << 45;
constexpr int kReuseShift = 58;
constexpr std::uint64_t kFlags = kDoesNotYield | std::uint64_t{0b111} << kReuseShift;
constexpr Instruction kWgmma{0x79f3, kStallOfOne};

Instruction multiply_add(std::uint64_t target, std::uint64_t a, std::uint64_t b, std::uint64_t c) {
    return {0x7223 | target << 16 | a << 24 | b << 32, kStallOfOne | c};
}

// For each instruction, Y if it yields and keeps nothing, and otherwise the bits of the sources that it keeps.
std::string flags_after(std::vector<Instruction> code, int period) {
    sm90::space_yields(code, period);
    std::string text;
    for (const Instruction& instruction : code) {
        text += (instruction.high & kFlags) == 0 ? "Y" : std::to_string(instruction.high >> kReuseShift);
    }
    return text;
}

TEST(Yields, ComeAtThePeriodAfterEachWgmma) {
    std::vector<Instruction> code;
    for (const int length : {6, 10}) {
        code.push_back(kWgmma);
        for (int i = 0; i < length; ++i) {
            code.push_back(multiply_add(100 + i, 24 + i, 7, 100 + i));
        }
    }
    EXPECT_EQ(flags_after(code, 4), "Y222Y2YY222Y222Y2Y");

    // The compiler's own flags are replaced, except at the end of a run.
    for (Instruction& instruction : code) {
        instruction.high |= kFlags;
    }
    EXPECT_EQ(flags_after(code, 4), "7222Y277222Y222Y27");
}

TEST(Yields, KeepOnlyWhatTheNextReadsUnchangedInTheSamePlace) {
    const auto first_of = [](Instruction first, Instruction second) { return flags_after({first, second}, 8).at(0); };
    EXPECT_EQ(first_of(multiply_add(9, 1, 2, 3), multiply_add(10, 1, 2, 3)), '7');
    EXPECT_EQ(first_of(multiply_add(9, 1, 2, 3), multiply_add(10, 2, 3, 1)), '0');
    EXPECT_EQ(first_of(multiply_add(3, 1, 2, 3), multiply_add(10, 1, 2, 3)), '3');
    EXPECT_EQ(first_of(multiply_add(9, 1, 2, 255), multiply_add(10, 4, 2, 255)), '2');
}

TEST(Yields, LeaveStallsAndPredicatesAlone) {
    Instruction stalling = multiply_add(9, 1, 2, 3);
    stalling.high += kStallOfOne;
    Instruction predicated = multiply_add(9, 1, 2, 3);
    predicated.low &= ~std::uint64_t{0x7000};
    const std::vector<Instruction> before = {stalling, multiply_add(9, 1, 2, 3), predicated, multiply_add(9, 1, 2, 3)};
    std::vector<Instruction> after = before;
    sm90::space_yields(after, 8);
    EXPECT_EQ(after, before);
}

TEST(YieldPatch, LeavesTheCubinsOfAnUntestedCompilerAlone) {
    const jit::CubinPatch patch = sm90::yield_patch(8);
    std::string cubin = "not a cubin, which only a patcher that reads it would notice";
    EXPECT_THROW(patch.apply(cubin, {13, 0}), Error);
    for (const jit::CompilerVersion version : {jit::CompilerVersion{12, 3}, {13, 99}, {14, 0}}) {
        EXPECT_NO_THROW(patch.apply(cubin, version)) << version;
    }
}

TEST(YieldPatch, PutsItsPeriodAndTheHashOfItsCodeInTheCacheKey) {
    jit::KernelSource source = tiny_kernel();
    std::set<std::string> stems;
    for (const int period : {0, 4, 8}) {
        source.patch = sm90::yield_patch(period);
        stems.insert(jit::entry_stem(source, kTarget));
    }
    EXPECT_EQ(stems.size(), 3);
    EXPECT_EQ(source.patch.key.find_first_not_of("0123456789abcdef"), 64) << "no SHA-256 in " << source.patch.key;
}

ISOLATED_TEST(YieldPatch, ChangesOnlyTheFlagsOfMultiplyAdds) {
    const sm90::GemmConfig config{.tiling = {.warpgroups = 2, .width = 128}};
    const std::string requested = jit::find_or_compile(source_of(config), kTarget).cubin;
    std::string patched_anyway = requested;
    sm90::yield_patch(3).apply(patched_anyway, jit::nvrtc().version);
    set_variable("GEMMSMITH_NO_CUBIN_PATCH", "1");
    const std::string plain = jit::find_or_compile(source_of(config), kTarget).cubin;
    EXPECT_EQ(jit::file_names_in(sandbox() / "cache").size(), 2);
    if (jit::nvrtc().version != jit::CompilerVersion{13, 0} && patched_anyway == requested) {  // an untested NVRTC
        EXPECT_EQ(requested, plain);
        return;
    }

    ASSERT_EQ(requested.size(), plain.size());
    int changed = 0;
    for (std::size_t offset = 0; offset + sizeof(Instruction) <= plain.size(); offset += sizeof(Instruction)) {
        Instruction before{};
        Instruction after{};
        std::memcpy(&before, &plain[offset], sizeof(before));
        std::memcpy(&after, &requested[offset], sizeof(after));
        const bool may_change = (before.low & 0xffff) == 0x7223;
        EXPECT_EQ(before.low, after.low);
        EXPECT_EQ((before.high ^ after.high) & (may_change ? ~kFlags : ~std::uint64_t{0}), 0) << offset;
        changed += before == after ? 0 : 1;
    }
    EXPECT_GE(changed, 7) << "a K block's 64 multiply-adds were not found";
}

}  // namespace
}  // namespace gemmsmith::test
