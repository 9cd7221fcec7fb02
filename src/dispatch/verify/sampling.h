// What the level-2 checks of GEMMs and of the indexer share.
#pragma once

#include <algorithm>
#include <cstdint>
#include <iomanip>
#include <string>
#include <vector>

#include "core/error.h"

namespace gemmsmith::dispatch {

// Up to `most` indices of a range, evenly spaced, with its first and its last among them.
inline std::vector<int> sample_indices(int first, std::int64_t count, std::int64_t most) {
    std::vector<int> indices(std::min(count, most), first);
    for (std::int64_t index = 1; index < std::ssize(indices); ++index) {
        indices[index] += static_cast<int>(index * (count - 1) / (std::ssize(indices) - 1));
    }
    return indices;
}

[[noreturn]] inline void report_mismatch(const char* call, const std::string& place, float found, float expected) {
    fail(ErrorKind::kInternal, call, ": GEMMSMITH_CHECK=2 found ", std::setprecision(9), found, " in ", place,
         ", but the CPU computes ", expected,
         ". Unless other work writes these tensors during the call, this is a fault in gemmsmith: report it with the "
         "output of GEMMSMITH_LOG=1.");
}

}  // namespace gemmsmith::dispatch
