// What the engine keeps for each GPU. Every call needs that GPU's DeviceScope.
#pragma once

#include <string>
#include <tuple>
#include <vector>

#include "backends/sm90/source.h"
#include "core/gpu.h"
#include "cuda/device.h"
#include "cuda/kernel.h"

namespace gemmsmith::engine {

struct LoadedKernel {
    cuda::Kernel kernel;
    std::string cache_file;
};

// Finds, or else compiles, and loads the kernel. It stays loaded.
const LoadedKernel& loaded_kernel(const jit::KernelSource& source, int device);

// The same for a configuration that has a `source_of`, its own or the catalogue's. A thread's later calls take no lock.
template <typename Config>
const LoadedKernel& kernel_for(const Config& config, int device) {
    using plan::source_of;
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

// The GPU as the scope's stream has it: under a green context, only that context's SMs. It has its cluster capacities,
// which on the portable backend are 0 for all but single blocks. Its address can be part of a plan's key.
// Throws Error for a GPU that has no kernels.
const Gpu& measured_gpu(const cuda::DeviceScope& scope);

// Throws Error unless there are kernels for the target.
void require_kernels_for(std::string_view target);

}  // namespace gemmsmith::engine
