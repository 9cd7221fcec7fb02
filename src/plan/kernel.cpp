#include "plan/kernel.h"

#include <array>

#include "core/error.h"

namespace gemmsmith::plan {
namespace {

struct TypeNames {
    const char* enumerator;
    const char* ptx;
};

TypeNames names_of(DType type) {
    constexpr std::array<TypeNames, 6> kNames = {{{"kE4M3", "e4m3"},
                                                  {"kE5M2", "e5m2"},
                                                  {"kBF16", "bf16"},
                                                  {"kFP16", "f16"},
                                                  {"kFP32", "f32"},
                                                  {"kInt32", "s32"}}};
    return kNames.at(static_cast<std::size_t>(type));
}

// "%first, %first + 1, ...", as an asm statement names its operands.
std::string operand_list(int first, int count) {
    std::string text;
    for (int i = first; i < first + count; ++i) {
        text += concat(i == first ? "%" : ", %", i);
    }
    return text;
}

// The struct that kernels/ptx/wgmma.cuh describes.
std::string mma_source(const GemmConfig& config) {
    const int count = config.tiling.width / 2;
    std::string accumulators;
    for (int i = 0; i < count; ++i) {
        accumulators += concat(i == 0 ? "" : ", ", "\"+f\"(d[", i, "])");
    }
    const bool skinny = config.tiling.skinny();
    const std::string transposes =
        config.scaled() ? "" : concat(", ", config.left_transposed(), ", ", config.right_transposed());
    const std::string instruction =
        concat("wgmma.mma_async.sync.aligned.m64n", config.tiling.width, config.scaled() ? "k32" : "k16", ".f32.",
               names_of(skinny ? config.b : config.a).ptx, ".", names_of(skinny ? config.a : config.b).ptx, " {",
               operand_list(0, count), "}, ", operand_list(count, 2), ", p, 1, 1", transposes, ";");
    return concat("struct Mma {\n",                                                               //
                  "    static DEVICE_INLINE void run(float (&d)[", count, "], u64 left",          //
                  ", u64 right, bool add) {\n",                                                   //
                  "        asm volatile(\"{ .reg .pred p; setp.ne.b32 p, %", count + 2, ", 0; ",  //
                  instruction, " }\"\n",                                                          //
                  "            : ", accumulators, "\n",                                           //
                  "            : \"l\"(left), \"l\"(right), \"r\"(static_cast<u32>(add)));\n",    //
                  "    }\n};\n");
}

std::string name(const GemmConfig& config) {
    const Tiling& tiling = config.tiling;
    constexpr std::array kSchedules = {"", "m_grouped_", "k_grouped_"};
    return concat(kSchedules.at(static_cast<std::size_t>(config.schedule)),
                  config.scaled() ? "fp8" : names_of(config.a).ptx, "_gemm_", tiling.skinny() ? "skinny_" : "wide_",
                  tiling.m(), "x", tiling.n(), "_to_", names_of(config.d).ptx,
                  config.store == Store::kElements ? "_elements" : "");
}

std::string name(const KTableConfig& /*config*/) {
    return "k_group_table";
}

std::string name(const RepackConfig& config) {
    return concat(config.transposes ? "repack_transposed_" : "repack_", 8 * config.element_bytes, "bit");
}

std::string name(const ProbeConfig& /*config*/) {
    return "occupancy_probe";
}

std::string text(const GemmConfig& config) {
    const Tiling& tiling = config.tiling;
    constexpr std::array kSchedules = {"kDense", "kRowGroups", "kKGroups"};
    return concat(std::boolalpha, "#include \"kernels/sm90/gemm.cuh\"\nusing namespace gemmsmith;\n\n",
                  "constexpr GemmConfig kConfig{\n",                                                          //
                  "    .tiling = {.family = Family::", tiling.skinny() ? "kSkinny" : "kWide",                 //
                  ", .warpgroups = ", tiling.warpgroups,                                                      //
                  ", .left_parts = ", tiling.left_parts,                                                      //
                  ", .right_parts = ", tiling.right_parts,                                                    //
                  ", .width = ", tiling.width,                                                                //
                  ",\n               .partials = ", tiling.partials,                                          //
                  ", .unroll = ", tiling.unroll,                                                              //
                  ", .defers_store = ", tiling.defers_store,                                                  //
                  ", .blocks_per_sm = ", tiling.blocks_per_sm, ", .rotated = ", tiling.rotated, "},\n",       //
                  "    .a = DType::", names_of(config.a).enumerator,                                          //
                  ", .b = DType::", names_of(config.b).enumerator,                                            //
                  ", .d = DType::", names_of(config.d).enumerator,                                            //
                  ", .store = Store::", config.store == Store::kVectors ? "kVectors" : "kElements",           //
                  ",\n    .schedule = Schedule::", kSchedules.at(static_cast<std::size_t>(config.schedule)),  //
                  ", .b_row_scales = ", config.b_row_scales,                                                  //
                  ", .a_transposed = ", config.a_transposed,                                                  //
                  ", .b_transposed = ", config.b_transposed, "};\n\n",
                  mma_source(config),  //
                  "\nextern \"C\" __global__ __launch_bounds__(", tiling.threads(), ", ", tiling.blocks_per_sm, ")\n",
                  "void ", name(config), "(const __grid_constant__ GemmParams params) {\n",
                  "    sm90::gemm<kConfig, Mma>(params);\n}\n");
}

std::string text(const RepackConfig& config) {
    return concat(std::boolalpha, "#include \"kernels/sm90/repack.cuh\"\nusing namespace gemmsmith;\n\n",
                  "extern \"C\" __global__ __launch_bounds__(RepackConfig::kThreads)\n",  //
                  "void ", name(config), "(const __grid_constant__ RepackParams params) {\n",
                  "    sm90::repack<RepackConfig{.element_bytes = ", config.element_bytes,
                  ", .transposes = ", config.transposes, "}>(params);\n}\n");
}

std::string text(const KTableConfig& config) {
    return concat("#include \"kernels/sm90/k_table.cuh\"\nusing namespace gemmsmith;\n\n",
                  "extern \"C\" __global__ void ", name(config), "(const __grid_constant__ KTableParams params) {\n",
                  "    sm90::write_k_table(params);\n}\n");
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
