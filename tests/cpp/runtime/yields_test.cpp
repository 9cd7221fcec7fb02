// The scheduling flags that are set in a cubin.
#include "jit/yields.h"

#include <cstring>
#include <vector>

#include "backends/sm90/source.h"
#include "jit/files.h"
#include "support.h"

namespace gemmsmith::test {
namespace {

using jit::Instruction;

constexpr std::uint64_t kStallOfOne = std::uint64_t{1} << 41;
constexpr std::uint64_t kDoesNotYield = std::uint64_t{1} << 45;
constexpr int kKeepShift = 58;
constexpr std::uint64_t kFlags = kDoesNotYield | std::uint64_t{0b111} << kKeepShift;
constexpr Instruction kWgmma{0x79f3, kStallOfOne};

Instruction multiply_add(std::uint64_t target, std::uint64_t a, std::uint64_t b, std::uint64_t c) {
    return {0x7223 | target << 16 | a << 24 | b << 32, kStallOfOne | c};
}

// For each instruction, Y if it yields and keeps nothing, and otherwise the bits of the sources that it keeps.
std::string flags_after(std::vector<Instruction> code, int period) {
    jit::space_yields(code, period);
    std::string text;
    for (const Instruction& instruction : code) {
        text += (instruction.high & kFlags) == 0 ? "Y" : std::to_string(instruction.high >> kKeepShift);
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
    jit::space_yields(after, 8);
    EXPECT_EQ(after, before);
}

TEST(Yields, AreLeftAloneInTheCubinsOfAnUntestedCompiler) {
    EXPECT_TRUE(jit::knows_encoding_of({13, 0}));
    for (const jit::CompilerVersion version : {jit::CompilerVersion{12, 3}, {13, 99}, {14, 0}}) {
        EXPECT_FALSE(jit::knows_encoding_of(version)) << version;
    }
}

NVRTC_TEST(YieldRequest, ChangesOnlyTheFlagsOfMultiplyAdds) {
    const jit::KernelSource source = plan::source_of(GemmConfig{.tiling = {.warpgroups = 2, .width = 128}});
    const std::string requested = jit::find_or_compile(source, kTarget).cubin;
    set_variable("GEMMSMITH_NO_CUBIN_PATCH", "1");
    const std::string plain = jit::find_or_compile(source, kTarget).cubin;
    EXPECT_EQ(jit::file_names_in(sandbox() / "cache").size(), 2);
    if (!jit::knows_encoding_of(jit::nvrtc().version)) {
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
    EXPECT_GE(changed, 7) << "a block's 64 multiply-adds were not found";
}

}  // namespace
}  // namespace gemmsmith::test
