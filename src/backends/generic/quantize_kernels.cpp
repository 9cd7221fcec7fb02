#include "backends/generic/quantize_kernels.h"

#include <array>

#include "core/error.h"

namespace gemmsmith::plan {
namespace {

const char* spelling_of(ScaleSpan span) {
    constexpr std::array kNames = {"kAbsent", "kAlongRow", "kAlongColumn", "kSquare"};
    return kNames.at(static_cast<std::size_t>(span));
}

const char* spelling_of(DType type) {
    if (type == DType::kFP32) {
        return "kFP32";
    }
    return type == DType::kBF16 ? "kBF16" : "kFP16";
}

}  // namespace

jit::KernelSource source_of(const QuantizeKernel& kernel) {
    const QuantizeConfig& config = kernel.config;
    const char* family = config.stays_in_rows() ? "rows" : "tiles";
    const std::string name = concat(config.swiglu ? "swiglu_" : "", "quantize_", family);
    return {.name = name,
            .text = concat(std::boolalpha, "#include \"kernels/generic/quantize/", family,
                           ".cuh\"\nusing namespace gemmsmith;\n\n",  //
                           "constexpr QuantizeConfig kConfig{.type = DType::", spelling_of(config.type),
                           ", .plain = ScaleSpan::", spelling_of(config.plain), ", .transposed = ScaleSpan::",
                           spelling_of(config.transposed), ", .block = ", config.block, ", .swiglu = ", config.swiglu,
                           ", .vectors = ", config.vectors, ", .short_tiles = ", config.short_tiles, "};\n\n",
                           "extern \"C\" __global__ __launch_bounds__(kConfig.threads(), kConfig.max_ctas_per_sm())\n",
                           "void ", name, "(const __grid_constant__ QuantizeParams params) {\n",  //
                           "    generic::quantize_", family, "<kConfig>(params);\n}\n")};
}

jit::KernelSource source_of(const TailKernel& /*kernel*/) {
    return {.name = "clear_tail_rows",
            .text =
                "#include \"kernels/generic/quantize/tail.cuh\"\nusing namespace gemmsmith;\n\n"
                "extern \"C\" __global__ __launch_bounds__(TailClearing::kThreads)\n"
                "void clear_tail_rows(const __grid_constant__ TailClearing params) {\n"
                "    generic::clear_tail(params);\n}\n"};
}

std::vector<jit::KernelSource> quantize_sources() {
    using enum ScaleSpan;
    std::vector<jit::KernelSource> sources = {source_of(TailKernel{})};
    for (QuantizeConfig config : std::initializer_list<QuantizeConfig>{
             {.plain = kAlongRow},
             {.type = DType::kFP16, .plain = kAlongRow},
             {.type = DType::kFP32, .plain = kAlongRow},
             {.plain = kAlongRow, .block = kMxScaleBlock},
             {.plain = kAlongRow, .swiglu = true},
             {.plain = kAlongRow, .transposed = kAlongColumn},
             {.plain = kAlongColumn},
             {.plain = kSquare},
             {.type = DType::kFP32, .plain = kSquare},
             {.transposed = kSquare},
         }) {
        config.vectors = true;
        sources.push_back(source_of(QuantizeKernel{config}));
        if (config.stays_in_rows()) {
            config.short_tiles = true;
            sources.push_back(source_of(QuantizeKernel{config}));
        }
    }
    return sources;
}

}  // namespace gemmsmith::plan
