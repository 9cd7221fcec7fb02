// What the host knows of groups along K: the caller's copy of their lengths, and whether their gaps have scales.
#pragma once

#include <cstdint>
#include <optional>

#include "ops/args/argument.h"
#include "ops/gemm/gemm.h"

namespace gemmsmith::ops {

// Lengths that were rounded up only bound a count.
struct Bounds {
    std::int64_t least = 0;
    std::int64_t most = 0;

    [[nodiscard]] bool hold(std::int64_t count) const { return least <= count && count <= most; }
};

// Prints "3", or "from 3 to 5".
std::ostream& operator<<(std::ostream& out, Bounds bounds);

struct HostLengths {
    std::int64_t sum = 0;
    Bounds blocks;  // of scales
    Bounds words;   // of packed scales
    bool fit_16 = true;
};

// What a psum layout's lengths are rounded up to, and its name in messages.
struct KAlignment {
    std::int64_t value;
    const char* name;
};

// Whether the caller has said that the gaps have scales. Refuses an alignment that blocks do not fill.
bool said_to_be_padded(const char* call, const KGroups& groups, KAlignment alignment, std::int64_t block_size);

// Whether the caller has not said, and the scales may be padded ones from DeepGEMM 2.8, which has no such option.
bool may_be_padded(const KGroups& groups, std::int64_t alignment, std::int64_t block_size);

// Empty without ks_cpu. `count` is the number of groups, which was taken from `source`.
std::optional<HostLengths> checked_lengths(const KGroups& groups, std::int64_t count, const Argument& source,
                                           KAlignment alignment, std::int64_t block_size);

}  // namespace gemmsmith::ops
