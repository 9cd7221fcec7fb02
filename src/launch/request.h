#pragma once

#include <cstdint>
#include <utility>

#include "core/problems/gemm.h"
#include "kernels/sm90/gemm/config.h"

namespace gemmsmith::plan {

// How an operand lies in memory, as far as the copy engine cares.
enum class Access : std::uint8_t {
    kDirect,
    kTransposed,        // its columns are contiguous, and wgmma can read it so
    kRepack,            // its rows are misaligned, overlap or are strided
    kRepackTransposed,  // its columns are contiguous, and it is misaligned or not a 16-bit type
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
    bool b_row_scales = false;
    int a_scale_k = kScaleBlock;  // elements of K that share a scale
    int b_scale_k = kScaleBlock;
    bool b_packed_scales = false;
    bool has_gaps = false;
    bool swiglu = false;
    Grouping grouping = Grouping::kNone;
    int groups = 1;
    int alignment = 1;
    int expected_rows = 0;   // of a group; 0 when unknown
    int k_group_blocks = 0;  // the most blocks of a_scale_k that groups along K can have in all
    bool deterministic = false;
    bool constant_weights = false;
    bool constant_layout = false;
    bool pdl = true;
    int sm_limit = 0;  // 0 for none
    int tile_multiple_m = 1;
    int tile_multiple_n = 1;

    bool operator==(const Request&) const = default;

    [[nodiscard]] int usable_sms(int sms) const { return sm_limit > 0 ? smaller(sm_limit, sms) : sms; }
    [[nodiscard]] int terms() const { return grouping == Grouping::kSummed ? groups : 1; }
    [[nodiscard]] int k_blocks() const { return terms() * ceil_div(k, kBlockBytes / bytes_of(a)); }

    // Of a product, or of a group of rows. With no hint, the groups are taken to fill what room they have.
    [[nodiscard]] int mean_rows() const {
        if (expected_rows > 0) {
            return expected_rows;
        }
        return groups_rows(grouping) && grouping != Grouping::kMasked ? (m - 1) / groups + 1 : m;
    }

    // The kernel for this request with the given tiling.
    [[nodiscard]] GemmConfig config(const Tiling& tiling) const;
};

inline Matrix transposed(Matrix matrix) {
    std::swap(matrix.row_stride, matrix.column_stride);
    return matrix;
}

// How many matrices each tensor holds.
constexpr int a_matrices(Grouping kind, std::int64_t groups) {
    return kind == Grouping::kMasked || stacks_operands(kind) ? static_cast<int>(groups) : 1;
}

constexpr int b_matrices(Grouping kind, std::int64_t groups) {
    return groups_rows(kind) || stacks_operands(kind) ? static_cast<int>(groups) : 1;
}

constexpr int d_matrices(Grouping kind, std::int64_t groups) {
    return kind == Grouping::kMasked || groups_k(kind) || is_batch(kind) ? static_cast<int>(groups) : 1;
}

// Reads the process's settings too.
Request request_for(const GemmProblem& problem);

// Whether the copy engine adds the product to d, in place of c being loaded.
bool accumulates_in_place(const GemmProblem& problem);

}  // namespace gemmsmith::plan
