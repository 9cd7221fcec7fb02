#include "jit/nvrtc.h"

#include <tvm/ffi/string.h>

#include "api/python/export.h"

namespace gemmsmith::python {
namespace {

// A path crosses as bytes, since it need not be UTF-8.
void add_nvrtc_folder(const tvm::ffi::Bytes& folder) {
    jit::add_search_folder(folder);
}

}  // namespace

GEMMSMITH_EXPORT(add_nvrtc_folder, add_nvrtc_folder)

}  // namespace gemmsmith::python
