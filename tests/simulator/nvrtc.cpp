// An NVRTC for GEMMSMITH_NVRTC to name. It has the real one stop before ptxas, and gives PTX with line numbers in place
// of a cubin.
#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <string>
#include <vector>

#include "image.h"
#include "jit/nvrtc_api.h"

namespace simulator {
namespace {

using namespace gemmsmith::jit::api;

void* real_library = nullptr;

template <typename Returned = Result, typename... Arguments>
Returned call_real(const char* name, Arguments... arguments) {
    return reinterpret_cast<Returned (*)(Arguments...)>(dlsym(real_library, name))(arguments...);
}

// Empty if there is none.
std::string fetch(Program program, const std::string& what) {
    std::size_t bytes = 0;
    if (call_real(("nvrtcGet" + what + "Size").c_str(), program, &bytes) != kSuccess || bytes == 0) {
        return "";
    }
    std::string text(bytes, '\0');
    call_real(("nvrtcGet" + what).c_str(), program, text.data());
    text.pop_back();
    return text;
}

std::string image_of(Program program) {
    return std::string(kEmptyHeaderBytes, '\0') + fetch(program, "PTX");
}

// The library checks the registers of a kernel that uses `setmaxnreg`, to which ptxas gives all that its bounds allow.
std::string log_of(Program program) {
    const std::string ptx = fetch(program, "PTX");
    const auto bound = [&](const std::string& directive) {
        const std::size_t found = ptx.find(directive);
        return found == std::string::npos ? 1 : std::strtol(&ptx[found + directive.size()], nullptr, 10);
    };
    const long registers = std::min(65536 / bound(".maxntid") / bound(".minnctapersm") / 8 * 8, 255L);
    return fetch(program, "ProgramLog") + "simulator: Used " + std::to_string(registers) + " registers at most\n";
}

Result give_size(const std::string& text, std::size_t* bytes) {
    *bytes = text.size() + 1;
    return kSuccess;
}

Result give(const std::string& text, char* to) {
    std::memcpy(to, text.c_str(), text.size() + 1);
    return kSuccess;
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

// Takes the real library's handle from dlopen.
void simulator_use_nvrtc(void* library) {
    real_library = library;
}

Result nvrtcVersion(int* major, int* minor) {
    return call_real(__func__, major, minor);
}

const char* nvrtcGetErrorString(Result result) {
    return call_real<const char*>(__func__, result);
}

Result nvrtcCreateProgram(Program* program, const char* text, const char* name, int header_count,
                          const char* const* header_texts, const char* const* header_paths) {
    return call_real(__func__, program, text, name, header_count, header_texts, header_paths);
}

Result nvrtcDestroyProgram(Program* program) {
    return call_real(__func__, program);
}

Result nvrtcCompileProgram(Program program, int option_count, const char* const* options) {
    const std::string real_target = "-arch=sm_";
    std::string virtual_target;
    std::vector<const char*> changed = {"-lineinfo"};
    for (const std::string option : std::vector(options, options + option_count)) {
        if (option.starts_with(real_target)) {
            virtual_target = "-arch=compute_" + option.substr(real_target.size());
        }
        changed.push_back(option.starts_with(real_target) ? virtual_target.c_str() : options[changed.size() - 1]);
    }
    return call_real(__func__, program, static_cast<int>(changed.size()), changed.data());
}

Result nvrtcGetProgramLogSize(Program program, std::size_t* bytes) {
    return give_size(log_of(program), bytes);
}

Result nvrtcGetProgramLog(Program program, char* log) {
    return give(log_of(program), log);
}

Result nvrtcGetCUBINSize(Program program, std::size_t* bytes) {
    return give_size(image_of(program), bytes);
}

Result nvrtcGetCUBIN(Program program, char* cubin) {
    return give(image_of(program), cubin);
}
}
#pragma GCC visibility pop

}  // namespace simulator
