#pragma once

#include <cstddef>
#include <map>
#include <optional>
#include <string>

namespace stand_in {

struct KernelInfo {
    std::size_t parameter_bytes = 0;
    unsigned max_threads = 1024;  // from __launch_bounds__
};

struct Cubin {
    int capability = 0;  // 90 for sm_90a
    std::map<std::string, KernelInfo> kernels;
};

// Nothing unless the image is an ELF file for a GPU.
std::optional<Cubin> read_cubin(const void* image);

}  // namespace stand_in
