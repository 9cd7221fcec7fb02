// The headers under kernels/, as they were at build time. cmake/embed_sources.cmake writes the definitions.
#pragma once

#include <span>
#include <string_view>

namespace gemmsmith::jit {

struct EmbeddedFile {
    const char* path;  // from the root: "kernels/common/dtype.h"
    const char* text;
};

std::span<const EmbeddedFile> embedded_files();

// A hash of all their paths and texts.
std::string_view embedded_fingerprint();

}  // namespace gemmsmith::jit
