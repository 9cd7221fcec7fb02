#include "plan/known_gpus.h"

#include "core/error.h"

namespace gemmsmith::plan {

Gpu known_gpu(std::string_view name) {
    Gpu gpu{.name = "H100 SXM",
            .major = 9,
            .minor = 0,
            .sms = 132,
            .shared_bytes_per_block = 232448,
            .l2_bytes = 50 << 20,
            .memory_bytes_per_us = 3.352e6,
            .cluster_capacity = {0, 132, 66, 39, 30, 22, 17, 15, 15}};
    if (name == "h200") {
        gpu.name = "H200";
        gpu.l2_bytes = 60 << 20;
        gpu.memory_bytes_per_us = 4.814e6;
    } else if (name != "h100") {
        fail(ErrorKind::kInvalidArgument, "explain: gpu is '", name, "', which is not known. Pass h100 or h200.");
    }
    return gpu;
}

}  // namespace gemmsmith::plan
