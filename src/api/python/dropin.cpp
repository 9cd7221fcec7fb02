// What `import deep_gemm` changes in the library.
#include "api/python/export.h"
#include "jit/cache_folders.h"
#include "launch/diagnostics.h"

namespace gemmsmith::python {

GEMMSMITH_EXPORT(add_deep_gemm_cache_folder, jit::add_deep_gemm_cache_folder)
GEMMSMITH_EXPORT(ask_for_portable_notice, launch::ask_for_portable_notice)

}  // namespace gemmsmith::python
