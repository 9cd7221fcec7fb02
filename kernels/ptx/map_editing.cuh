// Makes tensor maps on the device, by changing a 128-byte aligned copy in shared memory and publishing it.
#pragma once

#include "kernels/common/tensor_map.h"
#include "kernels/ptx/base.cuh"

namespace gemmsmith::ptx {

DEVICE_INLINE void set_map_address(u32 map, const void* address) {
    asm volatile("tensormap.replace.tile.global_address.shared::cta.b1024.b64 [%0], %1;" ::"r"(map), "l"(address)
                 : "memory");
}

template <int kDimension>
DEVICE_INLINE void set_map_size(u32 map, int size) {
    asm volatile("tensormap.replace.tile.global_dim.shared::cta.b1024.b32 [%0], %1, %2;" ::"r"(map), "n"(kDimension),
                 "r"(size)
                 : "memory");
}

// Sets the stride of dimension 1. Compilers before 12.5 take it in units of 16 bytes.
DEVICE_INLINE void set_map_stride(u32 map, i64 bytes) {
    constexpr bool kCountsBytes = __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1205;
    const i64 stride = kCountsBytes ? bytes : bytes / 16;
    asm volatile("tensormap.replace.tile.global_stride.shared::cta.b1024.b64 [%0], 0, %1;" ::"r"(map), "l"(stride)
                 : "memory");
}

// Copies the edited map to global memory and releases it to TMA. The whole warp calls it.
DEVICE_INLINE void publish_map(TensorMap& to, u32 map) {
    asm volatile(
        "tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned [%0], [%1], 128;" ::"l"(
            &to),
        "r"(map)
        : "memory");
}

}  // namespace gemmsmith::ptx
