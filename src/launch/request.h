// The part of a GEMM that its plan depends on.
#pragma once

#include <cstdint>
#include <iosfwd>
#include <utility>

#include "core/problems/gemm.h"
#include "kernels/common/fields.h"

namespace gemmsmith::launch {

// How an operand lies in memory, which decides whether a kernel can read it in place.
enum class Access : std::uint8_t {
    kDirect,            // K-major, with rows that start on 16-byte boundaries
    kTransposed,        // MN-major, aligned, and of a 16-bit type
    kRepack,            // its rows are misaligned, overlap or are strided
    kRepackTransposed,  // MN-major, and either misaligned or not of a 16-bit type
    kGathered,          // like kDirect, through Groups::row_sources
};

// With the GPU, it determines the plan. It holds no address, so equal requests share one.
struct Request {
    int m = 1;
    int n = 1;
    int k = 0;
    OperandFormat a = kFp8Rows;
    OperandFormat b = kFp8Blocks;
    PrologueKind prologue = PrologueKind::kNone;
    EpilogueConfig epilogue;
    Access a_access = Access::kDirect;
    Access b_access = Access::kDirect;
    Store store = Store::kVectors;
    Grouping grouping = Grouping::kNone;
    int groups = 1;
    int alignment = 1;
    int expected_rows = 0;   // of a group; 0 when unknown
    int k_group_blocks = 0;  // the most blocks of a.block_k that groups along K can have in all
    int top_k = 0;           // these two are those of Slots
    int expert_numbers = 0;
    bool deterministic = false;
    bool constant_weights = false;
    bool constant_layout = false;
    bool has_optional_workspace = true;  // whether the plan may ask for any (Plan::optional_bytes)
    bool pdl = true;
    int sm_limit = 0;  // 0 for none
    int tile_multiple_m = 1;
    int tile_multiple_n = 1;

    // Those that bench/sweeps/ records.
    GEMMSMITH_FIELDS(m, n, k, a, b, epilogue, a_access, b_access, store, grouping, groups, alignment, expected_rows,
                     sm_limit)

    bool operator==(const Request&) const = default;

    [[nodiscard]] int usable_sms(int sms) const { return sm_limit > 0 ? smaller(sm_limit, sms) : sms; }
    // Not under an SM limit: the next kernel would wait on the SMs that the limit keeps free.
    [[nodiscard]] bool pdl_trigger(int sms) const { return usable_sms(sms) == sms; }
    // How many GEMMs are added up into one d.
    [[nodiscard]] int terms() const { return grouping == Grouping::kSummed ? groups : 1; }
    // The steps of a mainloop that takes 128 bytes of each row of a at a time.
    [[nodiscard]] int k_blocks() const { return terms() * ceil_div(k, 128 / bytes_of(a.element)); }

    // Of the GEMM, or of one group of rows. With no hint, the groups are assumed to fill all their rows.
    [[nodiscard]] int mean_rows() const {
        if (expected_rows > 0) {
            return expected_rows;
        }
        return groups_rows(grouping) && grouping != Grouping::kMasked ? (m - 1) / groups + 1 : m;
    }
};

// While one exists, this thread's requests have the settings that held when it was made. A layer first asks which GEMMs
// can be fused and then runs them, and another thread may change a setting in between.
class PinnedSettings {
public:
    PinnedSettings();
    ~PinnedSettings();
    PinnedSettings(const PinnedSettings&) = delete;
    PinnedSettings& operator=(const PinnedSettings&) = delete;

private:
    Request values_;  // only its settings are used
    const Request* outer_;
};

// Reads the process's settings too.
Request request_for(const GemmProblem& problem);

// In prose, for logs and messages.
std::ostream& operator<<(std::ostream& out, const Request& request);

// Whether the epilogue adds the result to d with a reducing store, in place of loading c.
bool accumulates_in_place(const GemmProblem& problem);

inline Matrix transposed(Matrix matrix) {
    std::swap(matrix.row_stride, matrix.column_stride);
    return matrix;
}

// How many matrices each tensor holds.
constexpr int a_matrices(Grouping kind, std::int64_t groups) {
    return kind == Grouping::kMasked || stacks_operands(kind) ? static_cast<int>(groups) : 1;
}

constexpr int b_matrices(Grouping kind, std::int64_t groups) {
    return groups_rows(kind) || stacks_operands(kind) || has_slots(kind) ? static_cast<int>(groups) : 1;
}

constexpr int d_matrices(Grouping kind, std::int64_t groups) {
    return kind == Grouping::kMasked || groups_k(kind) || is_batch(kind) ? static_cast<int>(groups) : 1;
}

}  // namespace gemmsmith::launch
