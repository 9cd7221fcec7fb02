#pragma once

#include <cstddef>

#include "core/call_context.h"

namespace gemmsmith::cuda {

// Device memory for the launches of one call, released in stream order at the end of the scope. It is 256-byte
// aligned and uninitialised, and may be taken during graph capture. Zero bytes cost nothing.
class Workspace {
public:
    // Optional memory comes only from the caller's allocator, and is null if there is none or that refuses. So a call
    // that needs no workspace is spared the pool, and the allocation nodes that it would put into a graph.
    enum class Need : bool { kRequired, kOptional };

    Workspace(std::size_t bytes, int device, const CallContext& context, Need need = Need::kRequired);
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
