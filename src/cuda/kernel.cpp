#include "cuda/kernel.h"

#include <array>
#include <ostream>

#include "core/settings.h"
#include "cuda/device.h"
#include "cuda/driver.h"
#include "cuda/instruction_set.h"

namespace gemmsmith::cuda {
namespace {

using LaunchAttributes = std::array<api::LaunchAttribute, 2>;

// The result points into `attributes`.
api::LaunchConfig configure(const LaunchShape& shape, void* stream, LaunchAttributes& attributes) {
    unsigned count = 0;
    if (shape.cluster != 1) {
        attributes[count++] = {.id = api::kClusterDimension, .value = {static_cast<unsigned>(shape.cluster), 1, 1}};
    }
    if (shape.dependent) {
        attributes[count++] = {.id = api::kProgrammaticSerialization, .value = {1}};
    }
    return {.grid = {static_cast<unsigned>(shape.ctas), 1, 1},
            .block = {static_cast<unsigned>(shape.threads), 1, 1},
            .shared_bytes = static_cast<unsigned>(shape.shared_bytes),
            .stream = stream,
            .attributes = attributes.data(),
            .attribute_count = count};
}

api::Handle load_module(int device, const std::string& cubin, const std::string& name) {
    api::Handle module = nullptr;
    const api::Result result = driver().cuModuleLoadData(&module, cubin.data());
    if (result == api::kNoBinaryForGpu) {
        const Gpu& gpu = describe(device);
        fail(ErrorKind::kUnavailable, name, " was compiled for a target that cuda:", device, " (compute capability ",
             gpu.major, '.', gpu.minor, ") cannot run: ", error_text(result), ". Correct or unset GEMMSMITH_ARCH.");
    }
    check(result, "load ", name, " on cuda:", device);
    return module;
}

}  // namespace

std::ostream& operator<<(std::ostream& out, const LaunchShape& shape) {
    return out << shape.ctas << " blocks of " << shape.threads << " threads, clusters of " << shape.cluster << ", "
               << shape.shared_bytes << " bytes of shared memory" << (shape.dependent ? ", dependent launch" : "");
}

Kernel::Kernel(int device, const std::string& cubin, const std::string& name, int max_shared_bytes, bool needs_l1)
    : device_(device), has_pdl_(instruction_set_of(device).has_pdl()), name_(name) {
    const PrimaryScope primary(device);
    const RelaxedCapture relaxed;
    api::Handle module = load_module(device, cubin, name);
    try {
        check(driver().cuModuleGetFunction(&function_, module, name.c_str()), "find ", name, " in its cubin");
        check(driver().cuFuncSetAttribute(function_, api::kMaxDynamicSharedBytes, max_shared_bytes), "give ", name, ' ',
              max_shared_bytes, " bytes of shared memory on cuda:", device);
        // With one carve-out for all kernels, an SM need not drain before it starts the next. But the largest
        // leaves little L1: on an H200, quantising 800 MB of weights takes 302 us with it, and 279 with the default.
        constexpr int kDriversChoice = -1;
        check(driver().cuFuncSetAttribute(function_, api::kSharedCarveoutPercent, needs_l1 ? kDriversChoice : 100),
              "set the shared memory carve-out of ", name);
    } catch (const Error&) {
        driver().cuModuleUnload(module);
        throw;
    }
    ++counters.loaded;
}

void Kernel::launch(const LaunchShape& shape, const void* parameters, void* stream) const {
    LaunchAttributes attributes;
    LaunchShape possible = shape;
    possible.dependent &= has_pdl_;
    const api::LaunchConfig config = configure(possible, stream, attributes);
    void* arguments = const_cast<void*>(parameters);
    check(driver().cuLaunchKernelEx(&config, function_, &arguments, nullptr), "launch ", name_, " on cuda:", device_,
          " (", possible, ")");
    counters.launches.fetch_add(1, std::memory_order_relaxed);
}

int Kernel::max_active_clusters(const LaunchShape& shape, const DeviceScope& scope) const {
    const RelaxedCapture relaxed;
    const int sms = scope.sms();
    int count = 0;
    if (shape.cluster == 1) {  // this query also works on GPUs that have no clusters
        check(
            driver().cuOccupancyMaxActiveBlocksPerMultiprocessor(&count, function_, shape.threads, shape.shared_bytes),
            "find the occupancy of ", name_, " (", shape, ")");
        return count * sms;
    }
    LaunchShape query = shape;
    query.ctas = shape.cluster * sms;
    query.dependent = false;
    LaunchAttributes attributes;
    const api::LaunchConfig config = configure(query, scope.partition() ? scope.stream() : nullptr, attributes);
    const api::Result result = driver().cuOccupancyMaxActiveClusters(&count, function_, &config);
    if (result == api::kInvalidClusterSize) {  // as under a small MPS share
        return 0;
    }
    check(result, "find the occupancy of ", name_, " (", query, ")");
    return count;
}

}  // namespace gemmsmith::cuda
