#include "engine/gpu_state.h"

#include <map>

#include "core/error.h"
#include "cuda/backend.h"
#include "cuda/device.h"
#include "cuda/driver.h"
#include "cuda/per_device.h"
#include "engine/diagnostics.h"

namespace gemmsmith::engine {
namespace {

struct KernelTable {
    ForkSafeMutex mutex;
    std::map<std::string, LoadedKernel> by_source;
};

constinit cuda::PerDevice<KernelTable> kernel_tables;
constinit cuda::PerDevice<Gpu> gpus;

void require_driver_for(std::string_view target) {
    const int installed = cuda::driver_version();
    const int needed = cuda::first_release_for(target);
    if (installed < needed) {
        fail(ErrorKind::kUnavailable, "the NVIDIA driver is for CUDA ", installed / 1000, '.', installed % 1000 / 10,
             ", but ", target, " needs ", needed / 1000, '.', needed % 1000 / 10, ". Update the driver.");
    }
}

}  // namespace

void require_kernels_for(std::string_view target) {
    if (cuda::capability_of(target) < cuda::kOldestCapability) {
        fail(ErrorKind::kUnavailable, "there are no kernels for ", target,
             ", only for sm_80 and later. Use an A100, an RTX 30 or a newer GPU, or tensors on the CPU.");
    }
}

const LoadedKernel& loaded_kernel(const jit::KernelSource& source, int device) {
    require_kernels_for(cuda::target_of(device));
    require_driver_for(cuda::target_of(device));
    give_portable_notice(cuda::target_of(device));
    KernelTable& table = kernel_tables.get(device, [] { return KernelTable{}; });
    {
        const std::lock_guard lock(table.mutex);
        if (const auto found = table.by_source.find(source.text); found != table.by_source.end()) {
            return found->second;
        }
    }
    // Compiling holds no lock, so that calls which need other kernels go on.
    const jit::Binary binary = jit::find_or_compile(source, cuda::target_of(device));
    const int shared_bytes = source.has_dynamic_shared_memory ? cuda::describe(device).shared_bytes_per_block : 0;

    const std::lock_guard lock(table.mutex);
    if (const auto found = table.by_source.find(source.text); found != table.by_source.end()) {
        return found->second;
    }
    LoadedKernel loaded{cuda::Kernel(device, binary.cubin, source.name, shared_bytes), binary.file};
    return table.by_source.emplace(source.text, std::move(loaded)).first->second;
}

const Gpu& measured_gpu(int device) {
    const cuda::Kernel& probe = kernel_for(plan::ProbeConfig{}, device).kernel;
    return gpus.get(device, [&] {
        Gpu gpu = cuda::describe(device);
        const int largest = cuda::backend_of(device).portable ? 1 : kMaxClusterSize;
        for (int size = 1; size <= largest; ++size) {
            gpu.cluster_capacity.at(size) = probe.max_active_clusters(
                {.threads = 128, .cluster = size, .shared_bytes = gpu.shared_bytes_per_block});
        }
        return gpu;
    });
}

}  // namespace gemmsmith::engine
