#include "engine/gpu_state.h"

#include <algorithm>
#include <list>

#include "core/error.h"
#include "cuda/device.h"
#include "cuda/per_device.h"

namespace gemmsmith::engine {
namespace {

struct KernelTable {
    ForkSafeMutex mutex;
    std::list<std::pair<plan::Kernel, LoadedKernel>> entries;  // short, and searched only for a new plan

    const LoadedKernel* find(const plan::Kernel& kernel) {
        const auto entry = std::ranges::find(entries, kernel, [](const auto& pair) { return pair.first; });
        return entry == entries.end() ? nullptr : &entry->second;
    }
};

constinit cuda::PerDevice<KernelTable> kernel_tables;
constinit cuda::PerDevice<Gpu> gpus;

}  // namespace

void require_kernels_for(std::string_view target) {
    if (target != "sm_90a") {
        fail(ErrorKind::kUnavailable, "there are no kernels for ", target,
             ", only for sm_90a. Use a Hopper GPU (H100, H200, H800, H20), or tensors on the CPU. If a Hopper GPU "
             "reports another capability, set GEMMSMITH_ARCH=sm_90a.");
    }
}

const LoadedKernel& loaded_kernel(const plan::Kernel& kernel, int device) {
    KernelTable& table = kernel_tables.get(device, [] { return KernelTable{}; });
    {
        const std::lock_guard lock(table.mutex);
        if (const LoadedKernel* found = table.find(kernel)) {
            return *found;
        }
    }
    // Compiling holds no lock, so that calls which need other kernels go on.
    const jit::KernelSource source = plan::source_of(kernel);
    const jit::Binary binary = jit::find_or_compile(source, cuda::target_of(device));
    const bool has_static_shared =
        std::holds_alternative<RepackConfig>(kernel) || std::holds_alternative<plan::KTableConfig>(kernel);
    const int shared_bytes = has_static_shared ? 0 : cuda::describe(device).shared_bytes_per_block;

    const std::lock_guard lock(table.mutex);
    if (const LoadedKernel* found = table.find(kernel)) {
        return *found;
    }
    LoadedKernel loaded{cuda::Kernel(device, binary.cubin, source.name, shared_bytes), binary.file};
    return table.entries.emplace_back(kernel, std::move(loaded)).second;
}

const Gpu& measured_gpu(int device) {
    require_kernels_for(cuda::target_of(device));
    const cuda::Kernel& probe = loaded_kernel(plan::ProbeConfig{}, device).kernel;
    return gpus.get(device, [&] {
        Gpu gpu = cuda::describe(device);
        for (int size = 1; size <= kMaxClusterSize; ++size) {
            gpu.cluster_capacity.at(size) = probe.max_active_clusters(
                {.threads = 128, .cluster = size, .shared_bytes = gpu.shared_bytes_per_block});
        }
        return gpu;
    });
}

}  // namespace gemmsmith::engine
