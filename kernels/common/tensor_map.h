#pragma once

namespace gemmsmith {

// A CUtensorMap: the driver's opaque description of a tensor for TMA.
struct alignas(64) TensorMap {
    unsigned long long opaque[16];
};

// The L2 eviction priority of a TMA copy. The values are those that `createpolicy` gives.
enum class CachePolicy : unsigned long long {
    kNormal = 0x1000000000000000,
    kEvictFirst = 0x12F0000000000000,
};

}  // namespace gemmsmith
