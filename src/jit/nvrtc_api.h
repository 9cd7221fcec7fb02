// The part of NVRTC's interface that we use, so that the build needs no toolkit. It is the same in CUDA 12 and 13.
// tests/cpp/runtime/declarations_test.cpp compares it with nvrtc.h.
#pragma once

#include <cstddef>

namespace gemmsmith::jit::api {

using Result = int;
using Program = void*;

enum Status : Result { kSuccess = 0, kOutOfMemory = 1, kInvalidOption = 5, kBuiltinsFailure = 7 };

// Calls `ENTRY(result, name, parameters...)` for each function.
#define GEMMSMITH_NVRTC_FUNCTIONS(ENTRY)                                                                      \
    ENTRY(Result, nvrtcVersion, int* major, int* minor)                                                       \
    ENTRY(const char*, nvrtcGetErrorString, Result result)                                                    \
    ENTRY(Result, nvrtcCreateProgram, Program* program, const char* text, const char* name, int header_count, \
          const char* const* header_texts, const char* const* header_paths)                                   \
    ENTRY(Result, nvrtcDestroyProgram, Program* program)                                                      \
    ENTRY(Result, nvrtcCompileProgram, Program program, int option_count, const char* const* options)         \
    ENTRY(Result, nvrtcGetProgramLogSize, Program program, std::size_t* bytes)                                \
    ENTRY(Result, nvrtcGetProgramLog, Program program, char* log)                                             \
    ENTRY(Result, nvrtcGetCUBINSize, Program program, std::size_t* bytes)                                     \
    ENTRY(Result, nvrtcGetCUBIN, Program program, char* cubin)

struct Functions {
#define GEMMSMITH_DECLARE(result, name, ...) result (*name)(__VA_ARGS__) = nullptr;
    GEMMSMITH_NVRTC_FUNCTIONS(GEMMSMITH_DECLARE)
#undef GEMMSMITH_DECLARE
};

}  // namespace gemmsmith::jit::api
