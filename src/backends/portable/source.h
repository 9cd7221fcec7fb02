// The names and sources of the portable GEMM kernels.
#pragma once

#include "backends/generic/gemm_params.h"
#include "kernels/portable/gemm/config.h"
#include "launch/entry_point.h"

namespace gemmsmith::portable {

inline std::string name_of(const PortableConfig& config) {
    const char* scales = config.a.has_mx_blocks() ? "mx_" : "";
    return concat(config.sums_terms ? "bmn_bnk_mn_gemm_impl_" : "",
                  config.scaled() ? "fp8" : launch::ptx_name(config.a.element), "_gemm_",
                  config.has_fp4() ? "fp4_" : scales, "portable_", config.tiling.m, "x", config.tiling.n,
                  generic::name_suffix(config.epilogue.activation));
}

inline jit::KernelSource source_of(const PortableConfig& config) {
    return launch::write_source({.name = name_of(config),
                                 .header = "kernels/portable/gemm/gemm.cuh",
                                 .definitions = launch::define_config(config),
                                 .function = "portable::gemm<kConfig>",
                                 .params = "portable::PortableGemmParams",
                                 .threads = config.tiling.threads(),
                                 .ctas_per_sm = config.tiling.max_ctas_per_sm,
                                 .has_dynamic_shared_memory = true});
}

}  // namespace gemmsmith::portable
