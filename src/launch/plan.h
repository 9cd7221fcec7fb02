// A plan says which kernels a GEMM launches, and how. It is a pure function of the request and the GPU, and holds no
// address: a Binding adds those for each call.
#pragma once

#include <any>
#include <array>
#include <cstddef>
#include <cstring>
#include <functional>
#include <iosfwd>
#include <new>
#include <vector>

#include "cuda/kernel.h"
#include "launch/gpu_state.h"
#include "launch/request.h"

namespace gemmsmith::launch {

struct Launch {
    // `config` is any kernel configuration with a source_of(config) in its own namespace.
    template <typename Config>
    Launch(const Config& config, const cuda::LaunchShape& launch_shape, const char* text = nullptr)
        : source([config] { return source_of(config); }),
          load([config](int device) { return &kernel_for(config, device); }),
          shape(launch_shape),
          purpose(text) {}

    std::function<jit::KernelSource()> source;
    std::function<const LoadedKernel*(int device)> load;  // builds no source text if this thread has seen the kernel
    cuda::LaunchShape shape;
    const char* purpose;  // null, or what the log says of a kernel that prepares an operand
};

struct Plan {
    std::vector<Launch> launches;  // in stream order, the GEMM kernel last
    std::size_t workspace_bytes = 0;
    // More, which come only from the caller's allocator. Where it gives none, another plan runs.
    std::size_t optional_bytes = 0;
    std::any details;  // only the backend that made the plan knows their type
};

// The few values that a backend's cost model chose, from which it can rebuild the plan. Only it knows their type.
class Choice {
public:
    template <typename Values>
    explicit Choice(const Values& values) {
        static_assert(sizeof(Values) <= sizeof(bytes_) && std::is_trivially_copyable_v<Values>);
        std::memcpy(bytes_.data(), &values, sizeof(Values));
    }

    template <typename Values>
    [[nodiscard]] Values as() const {
        Values values;
        std::memcpy(static_cast<void*>(&values), bytes_.data(), sizeof(Values));
        return values;
    }

private:
    std::array<std::byte, 64> bytes_{};
};

// The parameter structs of one call's launches, in the plan's order. It lives on the stack, and allocates nothing.
class Binding {
public:
    static constexpr int kMaxLaunches = 8;  // four conversions, a K table, two repacks and the GEMM

    // NOLINTNEXTLINE(cppcoreguidelines-pro-type-member-init): clearing the slots would cost time on every call
    Binding(std::byte* memory, std::ostream* log_stream) : workspace(memory), log(log_stream) {}

    // Gives the next launch its parameters. The reference stays valid, so they can be completed later.
    template <typename Params>
    Params& add(const Params& params) {
        static_assert(sizeof(Params) <= sizeof(Slot) && alignof(Params) <= alignof(Slot));
        return *new (&slots_.at(count_++)) Params(params);
    }

    [[nodiscard]] const void* parameters(std::size_t launch) const { return &slots_.at(launch); }

    std::byte* workspace;  // the plan's, aligned to kWorkspaceAlignment
    std::byte* optional_workspace = nullptr;
    std::ostream* log;  // null, or where to list the tensor maps

private:
    struct alignas(128) Slot {
        std::array<std::byte, 2048> bytes;
    };
    std::array<Slot, kMaxLaunches> slots_;
    std::size_t count_ = 0;
};

constexpr int kWorkspaceAlignment = 256;

}  // namespace gemmsmith::launch
