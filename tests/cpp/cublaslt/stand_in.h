// A libcublasLt that keeps count of its descriptors and records its calls. It multiplies FP32 matrices in host memory
// as their descriptors say, and like the real one rejects BF16 operands with an FP16 output.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <vector>

#pragma GCC visibility push(default)
namespace stand_in::cublaslt {

constexpr std::size_t kWorkspaceBytes = 4096;  // what every algorithm asks for

// A matrix layout, an operation or a preference.
struct Descriptor {
    int type = 0;  // of the elements, or of the computation
    std::int64_t rows = 0;
    std::int64_t columns = 0;
    std::int64_t leading = 0;
    std::map<int, std::int64_t> attributes;
};

struct Call {
    void* handle = nullptr;
    Descriptor operation;
    Descriptor a;
    void* workspace = nullptr;
    std::size_t workspace_bytes = 0;
    void* stream = nullptr;
};

struct Record {
    int live_descriptors = 0;
    int searches = 0;
    Descriptor preference;  // of the latest search
    std::vector<Call> calls;
};

Record& record();

}  // namespace stand_in::cublaslt
#pragma GCC visibility pop
