// From a GEMM entry point's tensors and options to the arguments of ops/gemm/gemm.h.
#pragma once

#include "api/c/convert.h"
#include "ops/gemm/gemm.h"

namespace gemmsmith::c_api {

// A tensor that the call does not have is null.
struct GemmTensors {
    const gemmsmith_tensor* a = nullptr;
    const gemmsmith_tensor* a_scales = nullptr;
    const gemmsmith_tensor* b = nullptr;
    const gemmsmith_tensor* b_scales = nullptr;
    const gemmsmith_tensor* d = nullptr;
    const gemmsmith_tensor* layout = nullptr;
};

ops::GemmArguments to_arguments(const char* call, const GemmTensors& tensors, const gemmsmith_gemm_options& options);

// For both structs of options that describe groups along K.
template <typename Options>
ops::KGroups to_k_groups(const char* call, const gemmsmith_tensor* layout, const Options& options) {
    if (options.ks_cpu_count < 0 || (options.ks_cpu == nullptr) != (options.ks_cpu_count == 0)) {
        refuse(call, "ks_cpu_count is ", options.ks_cpu_count, " and ks_cpu is ",
               options.ks_cpu == nullptr ? "NULL" : "not NULL",
               ". Give the lengths and the number of groups, or neither.");
    }
    return {.grouped_layout = to_tensor(call, "grouped_layout", layout),
            .ks_cpu = {options.ks_cpu, static_cast<std::size_t>(options.ks_cpu_count)},
            .use_psum_layout = options.use_psum_layout != 0,
            .use_padded_sf_layout =
                options.use_padded_sf_layout != 0 ? std::optional(options.use_padded_sf_layout > 0) : std::nullopt};
}

}  // namespace gemmsmith::c_api
