// What all device code needs. NVRTC has no standard headers, so the few tools that we use are here.
#pragma once

#include "kernels/common/integers.h"

#define DEVICE_INLINE __device__ __forceinline__

namespace gemmsmith {

// The newest generation whose instructions may be used, such as 89. It is the target's, unless the host asks for an
// older one. 89 brings FP8 conversions, and 90 brings PDL.
#ifdef GEMMSMITH_INSTRUCTION_SET
constexpr int kInstructionSet = GEMMSMITH_INSTRUCTION_SET;
#elif defined(__CUDA_ARCH__)
constexpr int kInstructionSet = __CUDA_ARCH__ / 10;
#else
constexpr int kInstructionSet = 90;
#endif

constexpr u32 kAllLanes = 0xffffffff;

template <int kValue>
struct Index {
    constexpr operator int() const { return kValue; }  // NOLINT(google-explicit-constructor)
};

// Calls body(Index<0>) to body(Index<kCount - 1>). Register arrays need indices that are constants.
template <int kCount, int kFirst = 0, typename Body>
DEVICE_INLINE void unrolled(const Body& body) {
    if constexpr (kFirst < kCount) {
        body(Index<kFirst>{});
        unrolled<kCount, kFirst + 1>(body);
    }
}

DEVICE_INLINE int lane_index() {
    return static_cast<int>(threadIdx.x % 32);
}

// Tells the compiler that a value is the same in every lane, so that it may live in a uniform register.
// A shuffle does not: with one, ptxas moves each wgmma's descriptors into uniform registers inside the mainloop.
DEVICE_INLINE int uniform(int value) {
    return __reduce_max_sync(kAllLanes, value);
}

// The same for a condition. After a branch that it cannot prove uniform, ptxas gives up on uniform registers.
DEVICE_INLINE bool uniform(bool condition) {
    return __all_sync(kAllLanes, condition);
}

// Hides where a per-lane value came from, so that ptxas keeps it in a register and does not recompute it in every
// iteration of a loop. The whole warp must call it.
DEVICE_INLINE u32 opaque(u32 value) {
    return __shfl_sync(kAllLanes, value, lane_index());
}

// A copy of an accumulator for a vector store. Storing the accumulators themselves would tie each to the register bank
// of its partial sum, and every FFMA of the mainloop would stall on that bank: 5% of a large GEMM on an H200. Adding
// zero is the cheapest copy that ptxas keeps.
DEVICE_INLINE float detached(float sum) {
    return sum + 0.0F;
}

DEVICE_INLINE int warp_index() {
    return uniform(static_cast<int>(threadIdx.x / 32));
}

DEVICE_INLINE u32 shared_address(const void* pointer) {
    return static_cast<u32>(__cvta_generic_to_shared(pointer));
}

}  // namespace gemmsmith
