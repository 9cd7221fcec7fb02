// The kernels that convert scales between layouts, and the one that expands FP4.
#include <algorithm>
#include <bit>

#include "backends/generic/step_kernel.h"

namespace gemmsmith::generic {
namespace {

constexpr StepKernel kernel(const char* name, const char* header, const char* function, const char* step) {
    return {name, header, function, step, kScaleThreads, kScaleCtasPerSm};
}

// Callers search profiles for "transpose" and "pack_fp32_into_ue8m0".
constexpr auto kTranspose =
    kernel("transpose_fp32_scales", "scales/tiles.cuh", "convert_scales<false>", "TiledConversion");
constexpr auto kPack = kernel("pack_fp32_into_ue8m0", "scales/tiles.cuh", "convert_scales<true>", "TiledConversion");
constexpr auto kPackGroups =
    kernel("k_grouped_pack_fp32_into_ue8m0", "scales/words.cuh", "pack_groups", "GroupPacking");
constexpr auto kUnpack = kernel("unpack_ue8m0_scales", "scales/words.cuh", "unpack_scales", "Unpacking");
constexpr auto kFromBytes = kernel("convert_ue8m0_bytes", "scales/bytes.cuh", "convert_scale_bytes", "ScaleConversion");
constexpr auto kExpandFp4 = kernel("expand_fp4_to_e4m3", "scales/bytes.cuh", "expand_fp4", "Fp4Expansion");
constexpr auto kUnpackWeight =
    kernel("unpack_mxfp4_weight", "scales/prepacked.cuh", "unpack_weight", "WeightUnpacking");

int bits_to_index(int count) {
    return static_cast<int>(std::bit_width(static_cast<unsigned>(count - 1)));
}

// A tile that is long in the source's contiguous dimension, but not much longer than the source.
ScaleTile tile_for(const ScaleCopy& copy) {
    const bool reads_down =
        copy.source_columns == 1 || (copy.rows > 1 && copy.source.row_stride < copy.source.column_stride);
    const int column_bits =
        reads_down ? ScaleTile::kElementBits - bits_to_index(copy.rows) : bits_to_index(copy.source_columns);
    return {.column_bits = std::clamp(column_bits, ScaleTile::kLeastColumnBits, ScaleTile::kMostColumnBits),
            .reads_down = reads_down};
}

}  // namespace

void run(const ScaleConversion& step, const launch::GpuCall& call) {
    if (step.from_bytes) {
        launch_step(launch_of(step), step, call);
        return;
    }
    const ScaleTile tile = tile_for(step.copy);
    launch_step({step.packs ? kPack : kTranspose, kScaleThreads * tile.count(step.copy)}, TiledConversion{step, tile},
                call);
}

void run(const GroupPacking& step, const launch::GpuCall& call) {
    launch_step({kPackGroups, 32 * scale_runs(step.copy, step.copy.target_columns)}, step, call);
}

StepLaunch launch_of(const ScaleConversion& from_bytes) {
    return {kFromBytes, byte_runs(from_bytes.copy)};
}

StepLaunch launch_of(const Unpacking& step) {
    const auto& [a, b, groups] = step;
    const i64 runs = scale_runs(a, words_to_unpack(a, groups)) + scale_runs(b, words_to_unpack(b, groups));
    return {kUnpack, 32 * runs};
}

StepLaunch launch_of(const Fp4Expansion& step) {
    return {kExpandFp4, step.chunks()};
}

StepLaunch launch_of(const WeightUnpacking& step) {
    return {kUnpackWeight, step.runs()};
}

std::vector<jit::KernelSource> scale_sources() {
    return {source_of(kTranspose), source_of(kPack),      source_of(kPackGroups),  source_of(kUnpack),
            source_of(kFromBytes), source_of(kExpandFp4), source_of(kUnpackWeight)};
}

}  // namespace gemmsmith::generic
