#include "backends/generic/scale_kernels.h"

#include <algorithm>
#include <array>
#include <bit>

#include "core/error.h"

namespace gemmsmith::plan {
namespace {

struct Entry {
    const char* name;
    const char* header;
    const char* function;
    const char* params;
};

// In the order of ScaleConfig::Job. Profiles are searched for "transpose" and "pack_fp32_into_ue8m0".
constexpr std::array<Entry, 6> kEntries = {{
    {"transpose_fp32_scales", "tiles.cuh", "convert_scales<false>", "ScaleConversionParams"},
    {"pack_fp32_into_ue8m0", "tiles.cuh", "convert_scales<true>", "ScaleConversionParams"},
    {"k_grouped_pack_fp32_into_ue8m0", "words.cuh", "pack_groups", "GroupPackingParams"},
    {"unpack_ue8m0_scales", "words.cuh", "unpack_scales", "UnpackingParams"},
    {"convert_ue8m0_bytes", "mx_bytes.cuh", "convert_scale_bytes", "ByteScaleParams"},
    {"expand_fp4_to_e4m3", "mx_bytes.cuh", "expand_fp4", "Fp4ExpansionParams"},
}};

jit::KernelSource source_of_entry(const Entry& entry) {
    return {.name = entry.name,
            .text = concat("#include \"kernels/generic/scales/", entry.header, "\"\nusing namespace gemmsmith;\n\n",
                           "extern \"C\" __global__ __launch_bounds__(kScaleThreads, kScaleCtasPerSm)\n",   //
                           "void ", entry.name, "(const __grid_constant__ ", entry.params, " params) {\n",  //
                           "    generic::", entry.function, "(params);\n}\n")};
}

int bits_to_index(int count) {
    return static_cast<int>(std::bit_width(static_cast<unsigned>(count - 1)));
}

}  // namespace

jit::KernelSource source_of(const ScaleConfig& config) {
    return source_of_entry(kEntries.at(static_cast<std::size_t>(config.job)));
}

std::vector<jit::KernelSource> scale_kernel_sources() {
    std::vector<jit::KernelSource> sources(kEntries.size());
    std::ranges::transform(kEntries, sources.begin(), source_of_entry);
    return sources;
}

ScaleTile tile_for(const ScaleCopy& copy) {
    const ScaleMatrix& source = copy.source;
    const bool reads_down = source.columns == 1 || (copy.rows > 1 && source.row_stride < source.column_stride);
    const int column_bits =
        reads_down ? ScaleTile::kElementBits - bits_to_index(copy.rows) : bits_to_index(source.columns);
    return {.column_bits = std::clamp(column_bits, ScaleTile::kLeastColumnBits, ScaleTile::kMostColumnBits),
            .reads_down = reads_down};
}

}  // namespace gemmsmith::plan
