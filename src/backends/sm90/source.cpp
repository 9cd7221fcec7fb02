#include "backends/sm90/source.h"

#include <array>

#include "backends/sm90/mma_source.h"
#include "core/error.h"
#include "jit/compile.h"
#include "jit/yields.h"

namespace gemmsmith::plan {
namespace {

MmaShape mma_shape(const GemmConfig& config) {
    const bool swap_ab = config.tiling.swap_ab();
    return {.width = config.tiling.width,
            .left = swap_ab ? config.b : config.a,
            .right = swap_ab ? config.a : (config.fp4() ? DType::kE4M3 : config.b),
            .left_transposed = config.left_transposed(),
            .right_transposed = config.right_transposed()};
}

std::string name(const GemmConfig& config) {
    const Tiling& tiling = config.tiling;
    // The last is spelled as the profiles of DeepGEMM's users expect it.
    constexpr std::array kSchedules = {"",         "m_grouped_", "k_grouped_",
                                       "batched_", "symmetric_", "bmn_bnk_mn_gemm_impl_"};
    return concat(kSchedules.at(static_cast<std::size_t>(config.schedule)),
                  config.scaled() ? "fp8" : ptx_name(config.a), "_gemm_", config.fp4() ? "fp4_" : "",
                  tiling.swap_ab() ? "skinny_" : "wide_", tiling.m(), "x", tiling.n(), "_to_",
                  config.swiglu ? "swiglu" : ptx_name(config.d), config.store == Store::kElements ? "_elements" : "");
}

std::string name(const PortableConfig& config) {
    const PortableTiling& tiling = config.tiling;
    const char* scales = config.fine_scales ? "mx_" : "";
    return concat(config.sums_terms ? "bmn_bnk_mn_gemm_impl_" : "", config.scaled() ? "fp8" : ptx_name(config.a),
                  "_gemm_", config.has_fp4() ? "fp4_" : scales, "portable_", tiling.m, "x", tiling.n);
}

std::string name(const IndexerConfig& config) {
    constexpr std::array kSources = {"", "paged_", "small_paged_"};
    return concat("fp8_", kSources.at(static_cast<std::size_t>(config.source)), "mqa_logits_",
                  config.tiling.cta_queries(), "x", config.lane_heads * config.tiling.lanes, "x", 32 * config.steps,
                  "_to_", ptx_name(config.logits));
}

std::string name(const KTableConfig& config) {
    return config.has_maps ? "k_group_table" : "k_group_spans";
}

std::string name(const RepackConfig& config) {
    return concat(config.transposes ? "repack_transposed_" : "repack_", 8 * config.element_bytes, "bit");
}

std::string name(const ProbeConfig& /*config*/) {
    return "occupancy_probe";
}

std::string launch_bounds(const auto& tiling) {
    return concat("\n", jit::entry_registers_line(tiling.registers().entry),  //
                  "extern \"C\" __global__ __launch_bounds__(", tiling.threads(), ", ", tiling.max_ctas_per_sm, ")\n");
}

// The periods are the best on an H200. Skinny tiles have too few multiply-adds for it to matter.
std::string yields(const GemmConfig& config) {
    if (!config.scaled() || config.tiling.swap_ab()) {
        return "";
    }
    return jit::yield_request(config.b_row_scales ? 4 : 8);
}

std::string text(const GemmConfig& config) {
    const Tiling& tiling = config.tiling;
    constexpr std::array kSchedules = {"kDense", "kRowGroups", "kKGroups", "kBatch", "kSymmetric", "kSummed"};
    return concat(std::boolalpha, "#include \"kernels/sm90/gemm/gemm.cuh\"\nusing namespace gemmsmith;\n\n",
                  "constexpr GemmConfig kConfig{\n",                                            //
                  "    .tiling = {.family = Family::", tiling.swap_ab() ? "kSwapAB" : "kWide",  //
                  ", .warpgroups = ", tiling.warpgroups,                                        //
                  ", .left_parts = ", tiling.left_parts,                                        //
                  ", .right_parts = ", tiling.right_parts,                                      //
                  ", .width = ", tiling.width,                                                  //
                  ",\n               .partials = ", tiling.partials,                            //
                  ", .unroll = ", tiling.unroll,                                                //
                  ", .overlaps_epilogue = ", tiling.overlaps_epilogue,                          //
                  ", .max_ctas_per_sm = ", tiling.max_ctas_per_sm, ", .rotated = ", tiling.rotated,
                  ", .dequant_warpgroups = ", tiling.dequant_warpgroups,
                  "},\n",                                                                                     //
                  "    .a = ", enumerator_name(config.a),                                                     //
                  ", .b = ", enumerator_name(config.b),                                                       //
                  ", .d = ", enumerator_name(config.d),                                                       //
                  ", .store = Store::", config.store == Store::kVectors ? "kVectors" : "kElements",           //
                  ",\n    .schedule = Schedule::", kSchedules.at(static_cast<std::size_t>(config.schedule)),  //
                  ", .b_row_scales = ", config.b_row_scales,                                                  //
                  ", .a_transposed = ", config.a_transposed,                                                  //
                  ", .b_transposed = ", config.b_transposed, ", .has_gaps = ", config.has_gaps,
                  ", .b_packed_scales = ", config.b_packed_scales, ", .swiglu = ", config.swiglu, "};\n\n",
                  mma_source(mma_shape(config)),  //
                  yields(config),                 //
                  launch_bounds(tiling),          //
                  "void ", name(config), "(const __grid_constant__ ", config.swiglu ? "SwigluParams" : "GemmParams",
                  " params) {\n", "    sm90::gemm<kConfig, Mma>(params);\n}\n");
}

std::string text(const PortableConfig& config) {
    const PortableTiling& tiling = config.tiling;
    return concat(std::boolalpha, "#include \"kernels/portable/gemm/gemm.cuh\"\nusing namespace gemmsmith;\n\n",
                  "constexpr PortableConfig kConfig{\n",                                                     //
                  "    .tiling = {.m = ", tiling.m, ", .n = ", tiling.n,                                     //
                  ", .warps_m = ", tiling.warps_m, ", .warps_n = ", tiling.warps_n,                          //
                  ", .slices = ", tiling.slices, ", .max_ctas_per_sm = ", tiling.max_ctas_per_sm, "},\n",    //
                  "    .a = ", enumerator_name(config.a), ", .b = ", enumerator_name(config.b),              //
                  ", .fine_scales = ", config.fine_scales, ", .sums_terms = ", config.sums_terms, "};\n\n",  //
                  "extern \"C\" __global__ __launch_bounds__(", tiling.threads(), ", ", tiling.max_ctas_per_sm,
                  ")\n",  //
                  "void ", name(config), "(const __grid_constant__ PortableGemmParams params) {\n",
                  "    portable::gemm<kConfig>(params);\n}\n");
}

std::string text(const IndexerConfig& config) {
    const IndexerTiling& tiling = config.tiling;
    constexpr std::array kSources = {"kFlat", "kPages", "kSmallPages"};
    return concat(std::boolalpha, "#include \"kernels/sm90/indexer/indexer.cuh\"\nusing namespace gemmsmith;\n\n",
                  "constexpr IndexerConfig kConfig{\n",                                               //
                  "    .tiling = {.warpgroups = ", tiling.warpgroups,                                 //
                  ", .splits_keys = ", tiling.splits_keys,                                            //
                  ", .lanes = ", tiling.lanes,                                                        //
                  ", .max_ctas_per_sm = ", tiling.max_ctas_per_sm, "},\n",                            //
                  "    .source = KeySource::", kSources.at(static_cast<std::size_t>(config.source)),  //
                  ", .logits = ", enumerator_name(config.logits),                                     //
                  ", .lane_heads = ", config.lane_heads,                                              //
                  ", .steps = ", config.steps, "};\n\n",
                  mma_source({.width = config.columns(), .left = DType::kE4M3, .right = DType::kE4M3}),  //
                  launch_bounds(tiling),                                                                 //
                  "void ", name(config), "(const __grid_constant__ IndexerParams params) {\n",
                  "    sm90::indexer::compute_logits<kConfig, Mma>(params);\n}\n");
}

std::string text(const RepackConfig& config) {
    return concat(std::boolalpha, "#include \"kernels/generic/repack/repack.cuh\"\nusing namespace gemmsmith;\n\n",
                  "constexpr RepackConfig kConfig{.element_bytes = ", config.element_bytes,  //
                  ", .transposes = ", config.transposes, "};\n\n",                           //
                  "extern \"C\" __global__ __launch_bounds__(RepackConfig::kThreads)\n",     //
                  "void ", name(config), "(const __grid_constant__ RepackParams params) {\n",
                  "    generic::repack<kConfig>(params);\n}\n");
}

std::string text(const KTableConfig& config) {
    const char* family = config.has_maps ? "sm90" : "generic";
    return concat("#include \"kernels/", family, config.has_maps ? "/gemm" : "/repack",
                  "/k_table.cuh\"\nusing namespace gemmsmith;\n\n", "extern \"C\" __global__ void ", name(config),
                  "(const __grid_constant__ KTableParams params) {\n", "    ", family, "::write_k_table(params);\n}\n");
}

std::string text(const ProbeConfig& config) {
    return concat("extern \"C\" __global__ void ", name(config), "() {}\n");
}

}  // namespace

std::string name_of(const Kernel& kernel) {
    return std::visit([](const auto& config) { return name(config); }, kernel);
}

jit::KernelSource source_of(const Kernel& kernel) {
    return {.name = name_of(kernel),
            .text = std::visit([](const auto& config) { return text(config); }, kernel),
            .has_dynamic_shared_memory =
                !std::holds_alternative<RepackConfig>(kernel) && !std::holds_alternative<KTableConfig>(kernel)};
}

}  // namespace gemmsmith::plan
