#pragma once

#include <iosfwd>
#include <string>

namespace gemmsmith::cuda {

class DeviceScope;

struct LaunchShape {
    int ctas = 1;
    int threads = 1;
    int cluster = 1;  // CTAs in a cluster; it divides `ctas`
    int shared_bytes = 0;
    bool dependent = false;  // programmatic dependent launch (PDL), where the instruction set has it
};

std::ostream& operator<<(std::ostream& out, const LaunchShape& shape);

// A kernel that is loaded for one device and stays loaded. Every call needs that device's DeviceScope.
class Kernel {
public:
    // Allows launches with up to `max_shared_bytes`. Works during graph capture.
    // `needs_l1` is for a long kernel that streams through registers, whose loads in flight take room in L1.
    Kernel(int device, const std::string& cubin, const std::string& name, int max_shared_bytes, bool needs_l1 = false);

    // The kernel has one parameter, a struct, which is copied from `parameters`.
    void launch(const LaunchShape& shape, const void* parameters, void* stream) const;

    // How many clusters of this shape run at once on the scope's stream: 0 if they are too large for its SMs.
    // `shape.ctas` is ignored.
    [[nodiscard]] int max_active_clusters(const LaunchShape& shape, const DeviceScope& scope) const;

    [[nodiscard]] const std::string& name() const { return name_; }

private:
    int device_;
    bool has_pdl_;
    std::string name_;
    void* function_ = nullptr;
};

}  // namespace gemmsmith::cuda
