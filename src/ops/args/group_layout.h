// Checks the tensor that describes a call's groups and, for groups along K, the caller's host copy of their lengths.
#pragma once

#include <cstdint>
#include <optional>

#include "ops/args/argument.h"
#include "ops/gemm/gemm.h"

namespace gemmsmith::ops {

// Rank, dtype, device and size, which must be right even when there is nothing to compute.
// `form` is such as "[G]", and `source` is the tensor that `size` was taken from.
void require_layout_fits(const Argument& layout, const char* form, std::int64_t size, const Argument& source);

// The layout's entries, or null if it has none.
const std::int32_t* checked_entries(const Argument& layout, const Outputs& outputs);

Groups checked_groups(Grouping kind, std::int64_t count, const Argument& layout, const Outputs& outputs);

// The range of a count that is worked out from lengths which were rounded up.
struct Bounds {
    std::int64_t least = 0;
    std::int64_t most = 0;

    [[nodiscard]] bool hold(std::int64_t count) const { return least <= count && count <= most; }
};

// Prints "3", or "from 3 to 5".
std::ostream& operator<<(std::ostream& out, Bounds bounds);

struct HostLengths {
    std::int64_t sum = 0;
    Bounds blocks;       // of scales
    Bounds words;        // of packed scales
    bool fit_16 = true;  // all are multiples of 16
};

// What a psum layout's lengths are rounded up to, and its name in messages.
struct KAlignment {
    std::int64_t value;
    const char* name;
};

// Whether the caller has said that the gaps between groups have scales. Blocks must then fill the alignment.
bool said_to_be_padded(const char* call, const KGroups& groups, KAlignment alignment, std::int64_t block_size);

// Whether the gaps may have scales although use_padded_sf_layout was left out. DeepGEMM 2.8 has no such option.
bool may_be_padded(const KGroups& groups, std::int64_t alignment, std::int64_t block_size);

// Empty without ks_cpu. `count` is the number of groups, which was taken from `source`.
std::optional<HostLengths> checked_lengths(const KGroups& groups, std::int64_t count, const Argument& source,
                                           KAlignment alignment, std::int64_t block_size);

}  // namespace gemmsmith::ops
