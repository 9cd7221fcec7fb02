// The part of cuBLASLt's interface that we use, so that the build needs no toolkit.
// tests/cpp/cublaslt/declarations_test.cpp compares it with cublasLt.h.
#pragma once

#include <cstddef>
#include <cstdint>

namespace gemmsmith::cuda::cublaslt::api {

using Result = int;
using Handle = void*;  // the library's own, a descriptor or a stream

enum Status : Result {
    kSuccess = 0,
    kAllocationFailed = 3,
    kInvalidValue = 7,
    kArchitectureMismatch = 8,
    kNotSupported = 15,
};

enum DataType : int { kFloat32 = 0, kFloat16 = 2, kBfloat16 = 14, kE4M3 = 28, kE5M2 = 29, kE2M1 = 33 };
enum ComputeType : int { kComputeFloat32 = 68, kComputeTf32 = 77 };

enum LayoutAttribute : int {
    kBatchCount = 5,   // int32
    kBatchStride = 6,  // int64
};

enum OperationAttribute : int {
    kTransposeA = 3,  // int32
    kTransposeB = 4,
    kSmCountTarget = 15,  // int32
    kScalesOfA = 17,      // a pointer
    kScalesOfB = 18,
    kScaleModeOfA = 31,  // int32, from CUDA 12.8
    kScaleModeOfB = 32,
};

enum PreferenceAttribute : int {
    kMaxWorkspaceBytes = 1,  // uint64
    kReductionSchemes = 3,   // uint32
    kAlignmentOfA = 5,       // uint32
    kAlignmentOfB = 6,
    kAlignmentOfC = 7,
    kAlignmentOfD = 8,
};

constexpr std::int32_t kAsStored = 0;
constexpr std::int32_t kTransposed = 1;
constexpr std::int32_t kScaleEach16InE4M3 = 1;
constexpr std::uint32_t kReduceInComputeType = 2;

struct Algorithm {
    std::uint64_t data[8];
};

struct Heuristic {
    Algorithm algorithm;
    std::size_t workspace_bytes;
    Result state;
    float waves;
    int reserved[4];
};

// Calls `ENTRY(result, name, parameters...)` for each function.
#define GEMMSMITH_CUBLASLT_FUNCTIONS(ENTRY)                                                                           \
    ENTRY(std::size_t, cublasLtGetVersion, void)                                                                      \
    ENTRY(const char*, cublasLtGetStatusName, Result status)                                                          \
    ENTRY(Result, cublasLtCreate, Handle* handle)                                                                     \
    ENTRY(Result, cublasLtMatrixLayoutCreate, Handle* layout, DataType type, std::uint64_t rows,                      \
          std::uint64_t columns, std::int64_t leading)                                                                \
    ENTRY(Result, cublasLtMatrixLayoutSetAttribute, Handle layout, LayoutAttribute attribute, const void* value,      \
          std::size_t bytes)                                                                                          \
    ENTRY(Result, cublasLtMatrixLayoutDestroy, Handle layout)                                                         \
    ENTRY(Result, cublasLtMatmulDescCreate, Handle* operation, ComputeType compute, DataType scale_type)              \
    ENTRY(Result, cublasLtMatmulDescSetAttribute, Handle operation, OperationAttribute attribute, const void* value,  \
          std::size_t bytes)                                                                                          \
    ENTRY(Result, cublasLtMatmulDescDestroy, Handle operation)                                                        \
    ENTRY(Result, cublasLtMatmulPreferenceCreate, Handle* preference)                                                 \
    ENTRY(Result, cublasLtMatmulPreferenceSetAttribute, Handle preference, PreferenceAttribute attribute,             \
          const void* value, std::size_t bytes)                                                                       \
    ENTRY(Result, cublasLtMatmulPreferenceDestroy, Handle preference)                                                 \
    ENTRY(Result, cublasLtMatmulAlgoGetHeuristic, Handle handle, Handle operation, Handle a, Handle b, Handle c,      \
          Handle d, Handle preference, int wanted, Heuristic* results, int* found)                                    \
    ENTRY(Result, cublasLtMatmul, Handle handle, Handle operation, const void* alpha, const void* a, Handle a_layout, \
          const void* b, Handle b_layout, const void* beta, const void* c, Handle c_layout, void* d, Handle d_layout, \
          const Algorithm* algorithm, void* workspace, std::size_t workspace_bytes, Handle stream)

struct Functions {
#define GEMMSMITH_DECLARE(result, name, ...) result (*name)(__VA_ARGS__) = nullptr;
    GEMMSMITH_CUBLASLT_FUNCTIONS(GEMMSMITH_DECLARE)
#undef GEMMSMITH_DECLARE
};

}  // namespace gemmsmith::cuda::cublaslt::api
