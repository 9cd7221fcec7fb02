#pragma once

#include <cstddef>

#include "core/call_context.h"

namespace gemmsmith::cuda {

// Device memory for the launches of one call, released in stream order at the end of the scope. It is 256-byte
// aligned and uninitialised, and may be taken during graph capture. Zero bytes cost nothing.
class Workspace {
public:
    Workspace(std::size_t bytes, int device, const CallContext& context);
    ~Workspace();
    Workspace(const Workspace&) = delete;
    Workspace& operator=(const Workspace&) = delete;

    [[nodiscard]] std::byte* data() const { return data_; }

private:
    std::byte* data_ = nullptr;
    int device_;
    CallContext context_;
};

}  // namespace gemmsmith::cuda
