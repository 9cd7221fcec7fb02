#include "backends/sm90/source.h"

#include "backends/generic/gemm_params.h"
#include "backends/sm90/cubin_patch.h"
#include "backends/sm90/mma_source.h"
#include "launch/entry_point.h"

namespace gemmsmith::sm90 {
namespace {

MmaShape mma_shape(const GemmConfig& config) {
    const bool swap_ab = config.tiling.swap_ab();
    const DType b_in_shared_memory = config.fp4() ? DType::kE4M3 : config.b.element;
    return {.width = config.tiling.width,
            .left = swap_ab ? config.b.element : config.a.element,
            .right = swap_ab ? config.a.element : b_in_shared_memory,
            .left_transposed = config.left_transposed(),
            .right_transposed = config.right_transposed()};
}

// How often the FMAs of the promotion yield to other warps. On an H200, never yielding costs up to 20%, and yielding at
// every second one up to 4%. Swap-AB tiles have too few FMAs for it to matter.
int yield_period(const GemmConfig& config) {
    if (config.has_step_scales() && config.fp4() && config.tiling.width > 32) {
        return 4;  // these swap-AB tiles have enough FMAs: one of 128 rows gains 6%
    }
    if (!config.scaled() || config.tiling.swap_ab()) {
        return 0;
    }
    return config.b_row_scales() ? 4 : 8;
}

}  // namespace

std::string name_of(const GemmConfig& config) {
    const Tiling& tiling = config.tiling;
    // That of summed groups is spelled as the profiles of DeepGEMM's users expect it.
    constexpr std::array kSchedules = {
        "", "m_grouped_", "k_grouped_", "batched_", "symmetric_", "bmn_bnk_mn_gemm_impl_", "slot_", "summed_slot_"};
    constexpr std::array kPrologues = {"", "_quantizing_bf16", "_quantizing_f16", "_gating"};
    constexpr std::array kStores = {"", "_elements", "_with_c"};
    return concat(
        kSchedules.at(static_cast<std::size_t>(config.schedule)),
        config.scaled() ? "fp8" : launch::ptx_name(config.a.element), "_gemm_", config.fp4() ? "fp4_" : "",
        config.has_step_scales() ? concat(config.b.block_rows, "x32_") : "", tiling.swap_ab() ? "skinny_" : "wide_",
        tiling.m(), "x", tiling.n(), "_to_", config.swiglu() ? "swiglu" : launch::ptx_name(config.epilogue.d),
        kStores.at(static_cast<std::size_t>(config.store)), kPrologues.at(static_cast<std::size_t>(config.prologue)),
        config.a_gathered ? "_gathering" : "", config.guarded ? "_guarded" : "", tiling.streams_k ? "_stream_k" : "",
        config.has_column_scale() ? "_per_channel" : "", generic::name_suffix(config.epilogue.activation));
}

jit::KernelSource source_of(const GemmConfig& config) {
    const std::string function = config.has_slots() ? "slot_gemm" : "gemm";
    return launch::write_source({.name = name_of(config),
                                 .header = concat("kernels/sm90/gemm/", function, ".cuh"),
                                 .definitions = launch::define_config(config) + mma_source(mma_shape(config)),
                                 .function = concat("sm90::", function, "<kConfig, Mma>"),
                                 .params = "sm90::GemmParams",
                                 .threads = config.threads(),
                                 .ctas_per_sm = config.tiling.register_shares(),
                                 .has_dynamic_shared_memory = true,
                                 .entry_registers = config.has_slots() ? 0 : config.tiling.registers().entry,
                                 .patch = yield_patch(yield_period(config))});
}

jit::KernelSource source_of(const KTableConfig& /*config*/) {
    return launch::write_source({.name = "k_group_table",
                                 .header = "kernels/generic/repack/k_maps.cuh",
                                 .function = "write_k_table",
                                 .params = "KTableParams"});
}

}  // namespace gemmsmith::sm90
