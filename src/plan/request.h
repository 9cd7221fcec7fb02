#pragma once

#include <cstdint>

#include "core/gemm_problem.h"
#include "kernels/common/gemm_config.h"

namespace gemmsmith::plan {

// How an operand lies in memory, as far as the copy engine cares.
enum class Access : std::uint8_t {
    kDirect,
    kRepack,            // its rows are misaligned, overlap or are strided
    kRepackTransposed,  // its columns are the contiguous dimension
};

// All that a plan depends on, apart from the GPU. It holds no address, so equal requests share a plan.
struct Request {
    int m = 1;
    int n = 1;
    int k = 0;
    DType a = DType::kE4M3;
    DType b = DType::kE4M3;
    DType d = DType::kBF16;
    Access a_access = Access::kDirect;
    Access b_access = Access::kDirect;
    Store store = Store::kVectors;
    bool constant_weights = false;
    bool pdl = true;
    int sm_limit = 0;  // 0 for none
    int tile_multiple_m = 1;
    int tile_multiple_n = 1;

    bool operator==(const Request&) const = default;

    [[nodiscard]] int k_blocks() const { return ceil_div(k, kBlockBytes / bytes_of(a)); }
};

// Reads the process's settings too.
Request request_for(const GemmProblem& problem);

// Whether the copy engine adds the product to d, in place of c being loaded.
bool accumulates_in_place(const GemmProblem& problem);

}  // namespace gemmsmith::plan
