// TMA loads and stores. Every tensor map has three dimensions: the contiguous one, rows and groups.
#pragma once

#include "kernels/common/tensor_map.h"
#include "kernels/ptx/barrier.cuh"

namespace gemmsmith::ptx {

struct BoxOrigin {
    int x;
    int y;
    int z;
};

DEVICE_INLINE void prefetch_map(const TensorMap& map) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Must come before the first use of a tensor map that a kernel wrote.
DEVICE_INLINE void acquire_map(const TensorMap& map) {
    asm volatile("fence.proxy.tensormap::generic.acquire.gpu [%0], 128;" ::"l"(&map) : "memory");
}

DEVICE_INLINE void tma_prefetch(const TensorMap& map, BoxOrigin at, CachePolicy policy = CachePolicy::kNormal) {
    asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global.L2::cache_hint [%0, {%1, %2, %3}], %4;"
                 :
                 : "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "l"(static_cast<u64>(policy)));
}

// Prefetches into L2. The address and the size are multiples of 16.
DEVICE_INLINE void prefetch_bytes(const void* from, int bytes) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

DEVICE_INLINE void tma_load(u32 to, const TensorMap& map, BoxOrigin at, Barrier full, CachePolicy policy) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1, {%2, %3, %4}], [%5], %6;"
        :
        : "r"(to), "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(full.address), "l"(static_cast<u64>(policy))
        : "memory");
}

// A bulk copy, which needs no tensor map. Both addresses and the size are multiples of 16.
DEVICE_INLINE void load_bytes(u32 to, const void* from, int bytes, Barrier full, CachePolicy policy) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
        :
        : "r"(to), "l"(from), "r"(bytes), "r"(full.address), "l"(static_cast<u64>(policy))
        : "memory");
}

// Writes the same place, and signals the same barrier, in both CTAs of a cluster of two.
DEVICE_INLINE void tma_load_multicast(u32 to, const TensorMap& map, BoxOrigin at, Barrier full, CachePolicy policy) {
    constexpr u16 kBothCtas = 0b11;
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint"
        " [%0], [%1, {%2, %3, %4}], [%5], %6, %7;"
        :
        : "r"(to), "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(full.address), "h"(kBothCtas),
          "l"(static_cast<u64>(policy))
        : "memory");
}

DEVICE_INLINE void tma_store(const TensorMap& map, BoxOrigin at, u32 from, CachePolicy policy) {
    asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group.L2::cache_hint [%0, {%1, %2, %3}], [%4], %5;"
                 :
                 : "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(from), "l"(static_cast<u64>(policy))
                 : "memory");
}

DEVICE_INLINE void tma_reduce_add(const TensorMap& map, BoxOrigin at, u32 from, CachePolicy policy) {
    asm volatile(
        "cp.reduce.async.bulk.tensor.3d.global.shared::cta.add.bulk_group.L2::cache_hint [%0, {%1, %2, %3}], [%4], %5;"
        :
        : "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(from), "l"(static_cast<u64>(policy))
        : "memory");
}

DEVICE_INLINE void commit_stores() {
    asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Returns when all but this thread's newest kPending commits have read their shared memory.
template <int kPending>
DEVICE_INLINE void wait_for_store_reads() {
    asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

// Orders this thread's ordinary reads and writes of shared memory before the accesses of TMA and of wgmma.
DEVICE_INLINE void fence_proxy_async() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

}  // namespace gemmsmith::ptx
