#pragma once

namespace gemmsmith {

// The driver's description of a tensor for the copy engine (TMA). Its content is opaque.
struct alignas(64) TensorMap {
    unsigned long long opaque[16];
};

// How long L2 should keep what a copy touches. The values are those that `createpolicy` gives.
enum class CachePolicy : unsigned long long {
    kNormal = 0x1000000000000000,
    kEvictFirst = 0x12F0000000000000,
};

}  // namespace gemmsmith
