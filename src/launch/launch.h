// The one way to launch a kernel.
#pragma once

#include <type_traits>

#include "core/error.h"
#include "cuda/device.h"
#include "cuda/kernel.h"
#include "launch/gpu_state.h"
#include "launch/tuning.h"

namespace gemmsmith::launch {

// The grid of a kernel that loops over its work, and so needs no planning.
struct LoopingGrid {
    int ctas;
    bool pdl_trigger;  // not under an SM limit: the next kernel would wait on the SMs that the limit keeps free
};

// A call of the library, while it queues kernels on its stream.
class GpuCall : public cuda::DeviceScope {
public:
    GpuCall(const char* name, int device, void* stream) : DeviceScope(device, stream), name_(name) {}

    // Under an SM limit there are no more CTAs than SMs, because the hardware spreads CTAs over all the SMs it has.
    [[nodiscard]] LoopingGrid looping_grid(int ctas_per_sm) const;

    // Queues the kernel, unless launches_nothing(). GEMMSMITH_LOG=all prints each distinct launch once.
    void launch(const LoadedKernel& loaded, const cuda::LaunchShape& shape, const void* params) const;

    // The same for the kernel of `config`, which it loads, or first compiles, on first use. A warm-up that only
    // compiles gets that far, and a listing of plans does not.
    template <typename Config, typename Params>
    void launch(const Config& config, const cuda::LaunchShape& shape, const Params& params) const
        requires(!std::is_pointer_v<Params>) {
        if (!thread_tuning().lists) [[likely]] {
            launch(kernel_for(config, device()), shape, &params);
        }
    }

private:
    const char* name_;
};

// Runs `body(call)` with the GPU's context current, and starts the text of any error with the call's name.
template <typename Body>
auto on_gpu(const char* name, int device, void* stream, const Body& body) try {
    return body(GpuCall(name, device, stream));
} catch (const Error& error) {
    fail(error.kind(), name, ": ", error.what());
}

}  // namespace gemmsmith::launch
