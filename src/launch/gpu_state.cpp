#include "launch/gpu_state.h"

#include <algorithm>
#include <map>

#include "core/error.h"
#include "cuda/device.h"
#include "cuda/driver.h"
#include "cuda/instruction_set.h"
#include "cuda/per_device.h"

namespace gemmsmith::launch {
namespace {

struct KernelTable {
    ForkSafeMutex mutex;
    std::map<std::string, LoadedKernel> by_source;
};

struct PartitionTable {
    ForkSafeMutex mutex;
    std::map<cuda::Partition, Gpu> gpus;
};

constinit cuda::PerDevice<PartitionTable> partition_tables;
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

Gpu measure(const cuda::DeviceScope& scope) {
    const cuda::Kernel& probe = loaded_kernel(probe_source(), scope.device()).kernel;
    Gpu gpu = cuda::describe(scope.device());
    gpu.sms = scope.sms();
    const int largest = cuda::instruction_set_of(scope.device()).uses_tma_and_clusters() ? kMaxClusterSize : 1;
    for (int size = 1; size <= largest; ++size) {
        const cuda::LaunchShape shape{.threads = 128, .cluster = size, .shared_bytes = gpu.shared_bytes_per_cta};
        gpu.cluster_capacity.at(size) = std::min(probe.max_active_clusters(shape, scope), gpu.sms / size);
    }
    return gpu;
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
    KernelTable& table = kernel_tables.get(device, [] { return KernelTable{}; });
    {
        const std::lock_guard lock(table.mutex);
        if (const auto found = table.by_source.find(source.text); found != table.by_source.end()) {
            return found->second;
        }
    }
    // Compiling holds no lock, so that calls which need other kernels go on.
    const jit::Binary binary = jit::find_or_compile(source, cuda::target_of(device));
    const int shared_bytes = source.has_dynamic_shared_memory ? cuda::describe(device).shared_bytes_per_cta : 0;

    const std::lock_guard lock(table.mutex);
    if (const auto found = table.by_source.find(source.text); found != table.by_source.end()) {
        return found->second;
    }
    LoadedKernel loaded{cuda::Kernel(device, binary.cubin, source.name, shared_bytes, source.needs_l1), binary.file};
    return table.by_source.emplace(source.text, std::move(loaded)).first->second;
}

jit::KernelSource probe_source() {
    return {.name = "occupancy_probe",
            .text = "extern \"C\" __global__ void occupancy_probe() {}\n",
            .has_dynamic_shared_memory = true};
}

const Gpu& measured_gpu(const cuda::DeviceScope& scope) {
    const int device = scope.device();
    const std::optional<cuda::Partition>& partition = scope.partition();
    if (!partition) [[likely]] {
        return gpus.get(device, [&] {
            const cuda::PrimaryScope primary(device);  // a green context may be current, though the stream is not its
            return measure(scope);
        });
    }
    PartitionTable& table = partition_tables.get(device, [] { return PartitionTable{}; });
    const std::lock_guard lock(table.mutex);
    const auto found = table.gpus.find(*partition);
    return found != table.gpus.end() ? found->second : table.gpus.emplace(*partition, measure(scope)).first->second;
}

}  // namespace gemmsmith::launch
