#pragma once

#include "kernels/ptx/barrier.cuh"

namespace gemmsmith::sm90 {

extern __shared__ __align__(1024) u8 shared_memory[];

DEVICE_INLINE u32 shared_base() {
    return shared_address(shared_memory);
}

DEVICE_INLINE ptx::Barrier barrier_at(const u64& word) {
    return {shared_address(&word)};
}

}  // namespace gemmsmith::sm90
