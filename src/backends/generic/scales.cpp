#include "backends/generic/scales.h"

#include <algorithm>

#include "backends/generic/scale_kernels.h"
#include "core/error.h"
#include "core/settings.h"
#include "cuda/device.h"
#include "launch/gpu_state.h"
#include "launch/looping_grid.h"

namespace gemmsmith::engine {
namespace {

using Job = plan::ScaleConfig::Job;

constexpr int kWarps = kScaleThreads / 32;

template <typename Params>
void launch(const char* call, Job job, Params params, i64 wanted_blocks, int device, void* stream) try {
    const cuda::DeviceScope scope(device, stream);
    const LoadedKernel& loaded = kernel_for(plan::ScaleConfig{job}, device);
    const LoopingGrid grid = looping_grid(scope, kScaleCtasPerSm);
    const int blocks = static_cast<int>(std::min<i64>(wanted_blocks, grid.blocks));
    params.pdl_trigger = grid.pdl_trigger;
    loaded.kernel.launch({.blocks = blocks, .threads = kScaleThreads, .dependent = settings.pdl}, &params, stream);
} catch (const Error& error) {
    fail(error.kind(), call, ": ", error.what());
}

}  // namespace

void move_scales(const char* call, const ScaleConversion& conversion, int device, void* stream) {
    const ScaleTile tile = plan::tile_for(conversion.copy);
    launch(call, conversion.packs ? Job::kPack : Job::kTranspose,
           ScaleConversionParams{.conversion = conversion, .tile = tile}, tile.count(conversion.copy), device, stream);
}

void move_scales(const char* call, const GroupPacking& packing, int device, void* stream) {
    const i64 runs = scale_runs(packing.copy, packing.copy.target.columns);
    launch(call, Job::kPackGroups, GroupPackingParams{.packing = packing}, ceil_div(runs, kWarps), device, stream);
}

void move_scales(const char* call, const Unpacking& unpacking, int device, void* stream) {
    const auto& [a, b, groups] = unpacking;
    const i64 runs = scale_runs(a, words_to_unpack(a, groups)) + scale_runs(b, words_to_unpack(b, groups));
    launch(call, Job::kUnpack, UnpackingParams{.unpacking = unpacking}, ceil_div(runs, kWarps), device, stream);
}

void move_scales(const char* call, const ByteScaleCopy& copy, int device, void* stream) {
    launch(call, Job::kBytes, ByteScaleParams{.copy = copy}, ceil_div(copy.runs(), kScaleThreads), device, stream);
}

void expand(const char* call, const Fp4Expansion& expansion, int device, void* stream) {
    launch(call, Job::kExpandFp4, Fp4ExpansionParams{.expansion = expansion},
           ceil_div(expansion.chunks(), kScaleThreads), device, stream);
}

}  // namespace gemmsmith::engine
