#pragma once

namespace gemmsmith {

// The driver's description of a tensor for the copy engine (TMA). Its content is opaque.
struct alignas(64) TensorMap {
    unsigned long long opaque[16];
};

}  // namespace gemmsmith
