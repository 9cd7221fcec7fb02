#include "cuda/clear.h"

#include "core/fork_safe.h"
#include "core/shared_library.h"
#include "cuda/driver.h"

namespace gemmsmith::cuda {
namespace {

using SetBytes = api::Result(api::DevicePointer memory, unsigned char value, std::size_t bytes, api::Handle stream);

constinit Lazy<SetBytes*> set_bytes;

SetBytes* find_set_bytes() {
    SetBytes* function = nullptr;
    if (!SharedLibrary::find_loaded("libcuda.so.1").bind(function, "cuMemsetD8Async")) {
        fail(ErrorKind::kUnavailable, "the NVIDIA driver lacks cuMemsetD8Async. Install driver 525 or newer.");
    }
    return function;
}

}  // namespace

void clear(void* memory, std::size_t bytes, void* stream) {
    check(set_bytes.get(find_set_bytes)(reinterpret_cast<api::DevicePointer>(memory), 0, bytes, stream), "clear ",
          bytes, " bytes at ", memory);
}

}  // namespace gemmsmith::cuda
