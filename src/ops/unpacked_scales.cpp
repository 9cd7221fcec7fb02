#include "ops/unpacked_scales.h"

#include <algorithm>
#include <new>

#include "core/error.h"
#include "cpu/scales.h"
#include "engine/scales.h"
#include "engine/tuning.h"
#include "ops/overlap.h"

namespace gemmsmith::ops {
namespace {

constexpr int kFloatsPerSector = 8;

// Into MN-major scales that have no memory yet. Empty for scales that are not packed.
ScaleCopy copy_for(const Operand& operand, std::int64_t extent, const GemmProblem& problem,
                   std::int64_t k_group_words) {
    const Matrix& scales = operand.scales;
    if (!is_packed(scales)) {
        return {};
    }
    const bool along_k = groups_k(problem.groups.kind);
    const std::int64_t blocks = along_k ? problem.groups.scale_blocks : ceil_div(problem.k, kScaleBlock);
    const std::int64_t words = along_k ? k_group_words : ceil_div(blocks, kScalesPerWord);
    const std::int64_t rows = ceil_div(extent, operand.rows_per_scale);
    const std::int64_t pitch = round_up(rows, kFloatsPerSector);
    const bool shared = scales.group_stride == 0;  // one matrix serves every group
    return {.source = {.data = static_cast<u32*>(scales.data),
                       .group_stride = scales.group_stride,
                       .row_stride = scales.row_stride,
                       .column_stride = scales.column_stride,
                       .columns = static_cast<int>(words)},
            .target = {.group_stride = shared ? 0 : pitch * blocks,
                       .row_stride = 1,
                       .column_stride = pitch,
                       .columns = static_cast<int>(blocks)},
            .groups = shared ? 1 : static_cast<int>(problem.groups.count),
            .rows = static_cast<int>(rows)};
}

// A broadcast tensor may stand for more than a size can count. It is cut to a number that no allocator grants.
std::int64_t floats_in_target(const ScaleCopy& copy) {
    const std::int64_t matrix = copy.target.column_stride * copy.target.columns;
    return std::min(matrix, kMaxSpanBytes / std::max(copy.groups, 1)) * copy.groups;
}

BlockGroups block_groups_of(const GemmProblem& problem) {
    const Groups& groups = problem.groups;
    if (!groups_k(groups.kind)) {
        return {};
    }
    return {.layout = groups.layout,
            .grouping = groups.kind,
            .count = static_cast<int>(groups.count),
            .alignment = static_cast<int>(groups.alignment),
            .k = static_cast<int>(problem.k),
            .block_size = kScaleBlock};
}

void place_target(ScaleCopy& copy, Matrix& scales, void* memory) {
    if (!is_packed(scales)) {
        return;
    }
    copy.target.data = static_cast<u32*>(memory);
    scales = {.data = memory,
              .dtype = DType::kFP32,
              .row_stride = copy.target.row_stride,
              .column_stride = copy.target.column_stride,
              .group_stride = copy.target.group_stride};
}

}  // namespace

UnpackedScales::UnpackedScales(const GemmProblem& packed, const CallContext& context, std::int64_t k_group_words)
    : problem_(packed) {
    Unpacking unpacking{.a = copy_for(packed.a, packed.m, packed, k_group_words),
                        .b = copy_for(packed.b, packed.n, packed, k_group_words),
                        .groups = block_groups_of(packed)};
    const std::int64_t a_floats = floats_in_target(unpacking.a);
    float* memory = allocate(a_floats + floats_in_target(unpacking.b), context);
    place_target(unpacking.a, problem_.a.scales, memory);
    place_target(unpacking.b, problem_.b.scales, memory + a_floats);
    // The promise is about the caller's scales, and these are written just before the product.
    problem_.constant_weights = packed.constant_weights && !is_packed(packed.b.scales);

    if (packed.device.kind == Device::Kind::kCpu) {
        cpu::move_scales(unpacking);
    } else if (!engine::thread_tuning().lists) {
        engine::move_scales(packed.call, unpacking, packed.device.ordinal, context.stream);
    }
}

float* UnpackedScales::allocate(std::int64_t floats, const CallContext& context) try {
    if (problem_.device.kind == Device::Kind::kCpu) {
        on_host_.resize(floats);
        return on_host_.data();
    }
    return reinterpret_cast<float*>(on_gpu_.emplace(floats * sizeof(float), problem_.device.ordinal, context).data());
} catch (const Error& error) {
    fail(error.kind(), problem_.call, ": ", error.what());
} catch (const std::bad_alloc&) {
    fail(ErrorKind::kOutOfMemory, problem_.call, ": there is no room for ", floats,
         " unpacked scales. Split the call into smaller ones.");
}

}  // namespace gemmsmith::ops
