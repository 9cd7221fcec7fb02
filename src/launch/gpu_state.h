// What is kept for each GPU: its loaded kernels and its measured properties. Every call needs that GPU's DeviceScope.
#pragma once

#include <string>
#include <tuple>
#include <vector>

#include "core/gpu.h"
#include "cuda/device.h"
#include "cuda/kernel.h"
#include "jit/jit.h"

namespace gemmsmith::launch {

struct LoadedKernel {
    cuda::Kernel kernel;
    std::string cache_file;
};

// Finds, or else compiles, and loads the kernel. It stays loaded.
const LoadedKernel& loaded_kernel(const jit::KernelSource& source, int device);

// The same for a configuration with a source_of(config) in its own namespace. A thread's later calls take no lock.
template <typename Config>
const LoadedKernel& kernel_for(const Config& config, int device) {
    thread_local std::vector<std::tuple<Config, int, const LoadedKernel*>> known;
    for (const auto& [known_config, known_device, kernel] : known) {
        if (known_config == config && known_device == device) {
            return *kernel;
        }
    }
    const LoadedKernel& kernel = loaded_kernel(source_of(config), device);
    known.emplace_back(config, device, &kernel);
    return kernel;
}

// An empty kernel, with which the driver is asked how many clusters fit on a GPU.
jit::KernelSource probe_source();

// The GPU as the scope's stream has it: under a green context, only that context's SMs. Its cluster capacities are
// filled in, and are 0 above one CTA where kernels use no clusters. Its address can be part of a plan's key.
// Throws Error for a GPU that has no kernels.
const Gpu& measured_gpu(const cuda::DeviceScope& scope);

// Throws Error unless there are kernels for the target.
void require_kernels_for(std::string_view target);

}  // namespace gemmsmith::launch
