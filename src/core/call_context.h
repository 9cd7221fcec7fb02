#pragma once

#include <cstddef>

namespace gemmsmith {

// Where workspace memory comes from. With no callbacks it is allocated in stream order by the driver.
struct Allocator {
    // Returns 256-byte aligned memory on `device` that work queued on `stream` may use, or null.
    void* (*allocate)(void* user, std::size_t bytes, int device, void* stream) = nullptr;
    // Called once the work is queued, so the memory may only be reused in stream order.
    void (*release)(void* user, void* memory, int device, void* stream) = nullptr;
    void* user = nullptr;
};

// What a GPU call takes from its caller besides the arguments. The CPU backend ignores it.
struct CallContext {
    void* stream = nullptr;  // a CUstream
    Allocator allocator;
};

}  // namespace gemmsmith
