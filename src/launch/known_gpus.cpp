#include "launch/known_gpus.h"

#include "core/error.h"

namespace gemmsmith::launch {
namespace {

Gpu without_clusters(Gpu gpu) {
    gpu.cluster_capacity.at(1) = gpu.sms;
    return gpu;
}

}  // namespace

Gpu known_gpu(std::string_view name) {
    Gpu gpu{.name = "H100 SXM",
            .major = 9,
            .minor = 0,
            .sms = 132,
            .shared_bytes_per_cta = 232448,
            .l2_bytes = 50 << 20,
            .memory_bytes_per_us = 3.352e6,
            .cluster_capacity = {0, 132, 66, 39, 30, 22, 17, 15, 15}};
    if (name == "h200") {
        gpu.name = "H200";
        gpu.l2_bytes = 60 << 20;
        gpu.memory_bytes_per_us = 4.814e6;
    } else if (name == "b200" || name == "b300") {
        // From the data sheets. The capacities assume GPCs of 16 to 20 SMs, and have not been read from a card.
        const bool ultra = name == "b300";
        gpu = {ultra ? "B300" : "B200", 10, ultra ? 3 : 0, 148, 232448, 126 << 20, ultra ? 8e6 : 7.7e6};
        gpu.cluster_capacity = {0, 148, 74, 45, 33, 26, 22, 15, 15};
    } else if (name == "a100") {
        gpu = without_clusters({"A100 80GB", 8, 0, 108, 166912, 40 << 20, 2.039e6});
    } else if (name == "l40s") {
        gpu = without_clusters({"L40S", 8, 9, 142, 101376, 96 << 20, 0.864e6});
    } else if (name == "rtx5090") {
        gpu = without_clusters({"RTX 5090", 12, 0, 170, 101376, 96 << 20, 1.792e6});
    } else if (name != "h100") {
        fail(ErrorKind::kInvalidArgument, "explain: gpu is '", name,
             "', which is not known. Pass h100, h200, b200, b300, a100, l40s or rtx5090.");
    }
    return gpu;
}

}  // namespace gemmsmith::launch
