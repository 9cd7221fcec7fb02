// Finding NVRTC, compiling with it, and warming up.
#include "jit/compile.h"

#include <algorithm>
#include <thread>

#include "core/settings.h"
#include "cuda/device.h"
#include "cuda/driver.h"
#include "jit/embedded.h"
#include "jit/nvrtc.h"
#include "jit/warm_up.h"
#include "support.h"

namespace gemmsmith::test {
namespace {

namespace fs = std::filesystem;

// Makes a folder like pip's out of links, without loading NVRTC into this process. Returns the library in it.
fs::path link_nvrtc_into(const fs::path& folder) {
    fs::create_directories(folder);
    in_child([&] {
        const jit::Nvrtc& compiler = jit::nvrtc();
        fs::create_symlink(fs::canonical(compiler.path), folder / concat("libnvrtc.so.", compiler.version.major));
    });
    return fs::directory_iterator(folder)->path();
}

std::vector<jit::KernelSource> tiny_kernels(int count) {
    std::vector<jit::KernelSource> sources(count);
    for (int i = 0; i < count; ++i) {
        sources[i] = tiny_kernel(i);
    }
    return sources;
}

TEST(Embedded, MatchesTheKernelsFolder) {
    const fs::path root = GEMMSMITH_SOURCE_ROOT;
    std::size_t headers = 0;
    for (const fs::path& path : fs::recursive_directory_iterator(root / "kernels")) {
        headers += path.extension() == ".h" || path.extension() == ".cuh" ? 1 : 0;
    }
    EXPECT_EQ(jit::embedded_files().size(), headers);
    for (const jit::EmbeddedFile& file : jit::embedded_files()) {
        EXPECT_EQ(file.text, read_bytes(root / file.path)) << file.path;
    }
}

ISOLATED_TEST(Compile, GivesTheAssemblersLogEveryTimeAndSkipsTheCache) {
    for (int i = 0; i < 2; ++i) {
        const jit::Compilation result = jit::compile(tiny_kernel(), kTarget);
        EXPECT_TRUE(result.cubin.starts_with("\177ELF"));
        EXPECT_NE(result.log.find("0 bytes spill stores"), std::string::npos) << result.log;
    }
    EXPECT_EQ(counters.compiled, 2);
    EXPECT_FALSE(fs::exists(sandbox() / "cache"));
}

ISOLATED_TEST(Compile, IgnoresHeadersInTheWorkingDirectory) {
    write_bytes(sandbox() / "kernels/common/arithmetic.h", "#error read from the disk\n");
    fs::current_path(sandbox());
    EXPECT_FALSE(jit::compile(tiny_kernel(), kTarget).cubin.empty());
}

ISOLATED_TEST(Compile, ExplainsAFailureAndWorksAfterIt) {
    expect_error(ErrorKind::kInternal, {"broken for sm_90a", "no_such_name"}, [] {
        jit::find_or_compile({.name = "broken", .text = "__global__ void broken() { no_such_name(); }"}, kTarget);
    });
    expect_error(ErrorKind::kUnavailable, {"sm_999"}, [] { jit::find_or_compile(tiny_kernel(), "sm_999"); });
    for (const char* target : {"", "hopper", "compute_90a", "sm_90a -G", "sm_a"}) {
        expect_error(ErrorKind::kInvalidArgument, {"such as sm_90a"}, [&] { jit::compile(tiny_kernel(), target); });
    }
    EXPECT_TRUE(fs::is_empty(sandbox() / "cache"));
    EXPECT_TRUE(jit::find_or_compile(tiny_kernel(), kTarget).compiled);
}

TEST(OldNvrtc, IsNamedWithTheVersionThatTheGpuNeeds) {
    jit::Nvrtc compiler;
    compiler.version = {.major = 12, .minor = 8};
    EXPECT_NO_THROW(jit::require_knowledge_of("sm_120a", compiler));
    expect_error(ErrorKind::kUnavailable, {"NVRTC 12.8", "sm_121a", "needs 12.9", "pip install -U nvidia-cuda-nvrtc"},
                 [&] { jit::require_knowledge_of("sm_121a", compiler); });
}

TEST(OldNvrtc, MustEditTensorMapsForHopperOnly) {
    jit::Nvrtc compiler;
    compiler.version = {.major = 12, .minor = 2};
    EXPECT_NO_THROW(jit::require_knowledge_of("sm_89", compiler));
    expect_error(ErrorKind::kUnavailable, {"NVRTC 12.2", "too old for sm_90a", "needs 12.3", "nvidia-cuda-nvrtc-cu12"},
                 [&] { jit::require_knowledge_of("sm_90a", compiler); });
    compiler.version.minor = 3;
    EXPECT_NO_THROW(jit::require_knowledge_of("sm_90a", compiler));
}

ISOLATED_TEST(Compile, NeverStoresAKernelThatStartsWithTooFewRegisters) {
    jit::KernelSource source = tiny_kernel();
    source.entry_registers = 168;
    expect_error(ErrorKind::kUnavailable, {"tiny", "168", "hang", "GEMMSMITH_NVRTC"},
                 [&] { jit::find_or_compile(source, kTarget); });
    EXPECT_TRUE(fs::is_empty(sandbox() / "cache"));
}

ISOLATED_TEST(FindNvrtc, ExpandsTheHomeFolder) {
    const fs::path library = link_nvrtc_into(sandbox() / "pip");
    set_variable("HOME", sandbox());
    set_variable("GEMMSMITH_NVRTC", "~/pip");
    EXPECT_EQ(jit::nvrtc_report().path, library);
}

ISOLATED_TEST(FindNvrtc, TakesTheVariableBeforeRegisteredFolders) {
    const fs::path chosen = link_nvrtc_into(sandbox() / "chosen");
    jit::add_search_folder(link_nvrtc_into(sandbox() / "pip").parent_path());
    for (const fs::path& value : {chosen, chosen.parent_path()}) {
        in_child([&] {
            set_variable("GEMMSMITH_NVRTC", value);
            EXPECT_EQ(jit::nvrtc_report().path, chosen);
        });
    }
}

ISOLATED_TEST(FindNvrtc, TakesRegisteredFoldersBeforeTheSystemAndNeedsNoToolkit) {
    const fs::path library = link_nvrtc_into(sandbox() / "pip");
    write_bytes(sandbox() / "damaged" / library.filename(), "not a library");
    for (const char* name : {"GEMMSMITH_NVRTC", "CUDA_HOME", "CUDA_PATH", "PATH"}) {
        unsetenv(name);
    }
    for (const char* folder : {"absent", "damaged", "pip"}) {
        jit::add_search_folder(sandbox() / folder);
    }
    EXPECT_EQ(jit::nvrtc_report().path, library);
    EXPECT_FALSE(jit::compile(tiny_kernel(), kTarget).cubin.empty());
}

ISOLATED_TEST(FindNvrtc, NamesABadChoiceAndLooksAgain) {
    const fs::path library = link_nvrtc_into(sandbox() / "pip");
    set_variable("GEMMSMITH_NVRTC", sandbox() / "absent.so");
    expect_error(ErrorKind::kUnavailable, {"GEMMSMITH_NVRTC", "absent.so", "pip install"}, jit::nvrtc);
    set_variable("GEMMSMITH_NVRTC", "libm.so.6");
    expect_error(ErrorKind::kUnavailable, {"is not NVRTC"}, jit::nvrtc);
    set_variable("GEMMSMITH_NVRTC", library);
    EXPECT_EQ(jit::nvrtc_report().problem, "");
}

TEST(MissingDriver, IsNamedWithTheFix) {
    if (!cuda::driver_version()) {
        EXPECT_EQ(cuda::device_count(), 0);
        EXPECT_EQ(cuda::current_device(), 0);
        expect_error(ErrorKind::kUnavailable, {"NVIDIA driver", "libcuda.so.1", "525"}, [] { cuda::describe(0); });
    } else {
        GTEST_SKIP() << "this machine has a driver";
    }
}

ISOLATED_TEST(WarmUp, FillsTheCacheAndReportsOnTheCallingThread) {
    jit::find_or_compile(tiny_kernel(2), kTarget);
    const std::thread::id caller = std::this_thread::get_id();
    std::vector<int> seen;
    const jit::WarmUpProgress result = jit::warm_up(tiny_kernels(5), kTarget, [&](const jit::WarmUpProgress& now) {
        EXPECT_EQ(std::this_thread::get_id(), caller);
        EXPECT_EQ(now.total, 5);
        seen.push_back(now.done);
        return true;
    });
    EXPECT_EQ(result.done, 5);
    EXPECT_EQ(result.compiled, 4);
    EXPECT_EQ(result.unsaved, 0);
    EXPECT_TRUE(std::ranges::is_sorted(seen));
    EXPECT_EQ(seen.at(0), 0);
    EXPECT_EQ(seen.back(), 5);
    set_variable("GEMMSMITH_NO_COMPILE", "1");
    EXPECT_EQ(jit::warm_up(tiny_kernels(5), kTarget).done, 5);
    EXPECT_EQ(jit::warm_up({}, kTarget).done, 0);
}

ISOLATED_TEST(WarmUp, StopsWhenTheCallbackCancelsOrThrows) {
    const std::vector<jit::KernelSource> sources = tiny_kernels(500);
    const auto until_first = [](const jit::WarmUpProgress& now) { return now.done == 0; };
    const jit::WarmUpProgress result = jit::warm_up(sources, kTarget, until_first, 2);
    EXPECT_EQ(result.done, counters.compiled);
    EXPECT_GT(result.done, 0);
    const auto interrupt = [](const jit::WarmUpProgress& now) {
        return now.compiled == 0 ? true : throw std::range_error("interrupted");
    };
    EXPECT_THROW(jit::warm_up(sources, kTarget, interrupt, 2), std::range_error);
    EXPECT_LT(counters.compiled, 500);
}

ISOLATED_TEST(WarmUp, ReportsErrorsAndUnsavedKernels) {
    std::vector<jit::KernelSource> sources = tiny_kernels(3);
    write_bytes(sandbox() / "cache", "a file in the folder's place");
    EXPECT_EQ(jit::warm_up(sources, kTarget).unsaved, 3);
    sources[1].text += "\n#error on purpose";
    expect_error(ErrorKind::kInternal, {"on purpose"}, [&] { jit::warm_up(sources, kTarget); });
}

}  // namespace
}  // namespace gemmsmith::test
