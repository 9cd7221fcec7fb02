#include "jit/compile.h"

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <memory>

#include "core/error.h"
#include "core/os/fork_safe.h"
#include "core/settings.h"
#include "cuda/instruction_set.h"
#include "jit/embedded.h"
#include "jit/nvrtc.h"

namespace gemmsmith::jit {
namespace {

constexpr CompilerVersion kFirstToEditTensorMaps = {.major = 12, .minor = 3};  // which Hopper's kernels do
constexpr CompilerVersion kFirstWithOwnCache = {.major = 12, .minor = 9};

[[noreturn]] void fail_to_compile(const Nvrtc& compiler, api::Result result, const std::string& what,
                                  const std::string& log) {
    const std::string message = concat("NVRTC ", compiler.version, " (", compiler.path, ") could not compile ", what,
                                       ": ", compiler.nvrtcGetErrorString(result), ".");
    switch (result) {
        case api::kInvalidOption:
            fail(ErrorKind::kUnavailable, message, " Check the target, or install an NVRTC that knows it.\n", log);
        case api::kBuiltinsFailure:
            fail(ErrorKind::kUnavailable, message, " Put libnvrtc-builtins.so.", compiler.version,
                 " beside it, or install NVRTC again.\n", log);
        case api::kOutOfMemory:
            fail(ErrorKind::kOutOfMemory, message, '\n', log);
        default:
            fail(ErrorKind::kInternal, message, '\n', log);
    }
}

Compilation run_nvrtc(const Nvrtc& compiler, const KernelSource& source, std::string_view target,
                      const std::vector<std::string>& options) {
    const auto check = [&](api::Result result) {
        if (result != api::kSuccess) {
            fail(ErrorKind::kInternal, "NVRTC failed: ", compiler.nvrtcGetErrorString(result));
        }
    };
    std::vector<const char*> paths;
    std::vector<const char*> texts;
    for (const EmbeddedFile& file : embedded_files()) {
        paths.push_back(file.path);
        texts.push_back(file.text);
    }
    api::Program program = nullptr;
    check(compiler.nvrtcCreateProgram(&program, source.text.c_str(), (source.name + ".cu").c_str(),
                                      static_cast<int>(paths.size()), texts.data(), paths.data()));
    const std::unique_ptr<api::Program, api::Result (*)(api::Program*)> owner(&program, compiler.nvrtcDestroyProgram);
    const auto fetch = [&](auto* get_size, auto* get_bytes) {
        std::size_t size = 0;
        check(get_size(program, &size));
        std::string bytes(size, '\0');
        check(get_bytes(program, bytes.data()));
        return bytes;
    };

    std::vector<const char*> arguments(options.size());
    std::ranges::transform(options, arguments.begin(), [](const std::string& option) { return option.c_str(); });
    const api::Result result =
        compiler.nvrtcCompileProgram(program, static_cast<int>(options.size()), arguments.data());
    std::string log = fetch(compiler.nvrtcGetProgramLogSize, compiler.nvrtcGetProgramLog);
    std::erase(log, '\0');
    if (result != api::kSuccess) {
        fail_to_compile(compiler, result, concat(source.name, " for ", target), log);
    }
    return {.cubin = fetch(compiler.nvrtcGetCUBINSize, compiler.nvrtcGetCUBIN), .log = log};
}

// `setmaxnreg` waits for registers that other warps give up. If the CTA started with too few, it waits for ever.
void require_entry_registers(const KernelSource& source, const std::string& log, const Nvrtc& compiler) {
    const int needed = source.entry_registers;
    constexpr std::string_view kLabel = ": Used ";  // as in "ptxas info    : Used 168 registers"
    const std::size_t label = log.find(kLabel);
    const auto used = label == std::string::npos ? 0 : std::strtol(&log[label + kLabel.size()], nullptr, 10);
    if (needed != 0 && used != needed) {
        fail(ErrorKind::kUnavailable, "NVRTC ", compiler.version, " (", compiler.path, ") reports ", used,
             " registers at entry for ", source.name, ", whose warps deal out ", needed,
             " among themselves, so it could hang. Set GEMMSMITH_NVRTC to the path of NVRTC 12.8 or 13.0.\n", log);
    }
}

}  // namespace

void require_knowledge_of(std::string_view target, const Nvrtc& compiler) {
    const int release = cuda::first_release_for(target);
    CompilerVersion needed = {.major = release / 1000, .minor = release % 1000 / 10};
    if (cuda::instruction_set_for(target).has_wgmma) {
        needed = std::max(needed, kFirstToEditTensorMaps);
    }
    if (compiler.version < needed) {
        fail(ErrorKind::kUnavailable, "NVRTC ", compiler.version, " (", compiler.path, ") is too old for ", target,
             ", which needs ", needed, ". Run `pip install -U nvidia-cuda-nvrtc", needed.major == 12 ? "-cu12" : "",
             "`, or set GEMMSMITH_NVRTC to the path of a newer libnvrtc.so.");
    }
}

std::vector<std::string> compile_options(std::string_view target) {
    std::vector<std::string> options = {concat("-arch=", target), "-std=c++20", "-default-device",
                                        "--ptxas-options=-v"};
    if (const int generation = cuda::instruction_set_for(target).generation; generation < cuda::capability_of(target)) {
        options.push_back(concat("-DGEMMSMITH_INSTRUCTION_SET=", generation));
    }
    return options;
}

Compilation compile(const KernelSource& source, std::string_view target) {
    std::vector<std::string> options = compile_options(target);
    const Nvrtc& compiler = nvrtc();
    require_knowledge_of(target, compiler);
    if (compiler.version >= kFirstWithOwnCache) {
        // Its cache would initialise CUDA, after which a forked child has no GPU.
        options.emplace_back("--no-cache");
    }

    const DelayFork delay;  // NVRTC has locks of its own
    const auto start = std::chrono::steady_clock::now();
    Compilation compilation = run_nvrtc(compiler, source, target, options);
    ++counters.compiled;
    counters.compile_us += (std::chrono::steady_clock::now() - start) / std::chrono::microseconds(1);
    require_entry_registers(source, compilation.log, compiler);
    if (source.patch.apply) {
        source.patch.apply(compilation.cubin, compiler.version);
    }
    return compilation;
}

}  // namespace gemmsmith::jit
