#pragma once

#include <cstddef>
#include <map>
#include <optional>
#include <string>

namespace stand_in {

struct KernelInfo {
    std::size_t parameter_bytes = 0;
    unsigned max_threads = 1024;  // from __launch_bounds__
    // Only a Simulator fills in the rest.
    std::size_t static_shared_bytes = 0;
    std::size_t max_ctas_per_sm = 32;  // that its registers allow
    void* code = nullptr;
};

struct Cubin {
    int capability = 0;  // 90 for sm_90a
    std::map<std::string, KernelInfo> kernels;
};

// Nothing unless the image is an ELF file for a GPU.
std::optional<Cubin> read_cubin(const void* image);

}  // namespace stand_in
