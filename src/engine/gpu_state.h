// What the engine keeps for each GPU. Every call needs that GPU's DeviceScope.
#pragma once

#include <string>

#include "core/gpu.h"
#include "cuda/kernel.h"
#include "plan/kernel.h"

namespace gemmsmith::engine {

struct LoadedKernel {
    cuda::Kernel kernel;
    std::string cache_file;
};

// Finds, or else compiles, and loads the kernel. It stays loaded.
const LoadedKernel& loaded_kernel(const plan::Kernel& kernel, int device);

// With its cluster capacities. Throws Error for a GPU that has no kernels.
const Gpu& measured_gpu(int device);

// Throws Error unless there are kernels for the target.
void require_kernels_for(std::string_view target);

}  // namespace gemmsmith::engine
