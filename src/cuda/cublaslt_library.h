// Finds and loads cuBLASLt on first use. It takes the first of these that the driver, if there is one, can run:
//
//   1. GEMMSMITH_CUBLASLT, a file or a folder. When it is set, nothing else is tried.
//   2. A library that the process has loaded. A second copy would cost hundreds of megabytes.
//   3. The folders given to add_search_folder, in that order.
//   4. The loader's path, then the toolkits at CUDA_HOME, CUDA_PATH and /usr/local/cuda.
#pragma once

#include <string>

#include "core/os/shared_library.h"
#include "cuda/cublaslt_api.h"

namespace gemmsmith::cuda::cublaslt {

// Touches no file. It has no effect once the library has been found.
void add_search_folder(const std::string& folder);

// Throws Error, with the report's problem and fix, when there is none. The next call then searches again.
const api::Functions& library();

// For `doctor`. It does not initialise CUDA.
LibraryReport report();

}  // namespace gemmsmith::cuda::cublaslt
