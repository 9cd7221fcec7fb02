// The NVFP4 GEMM of cuBLASLt, whose E4M3 scales come in that library's tiled layout.
#include <algorithm>
#include <array>

#include "core/problems/nvfp4.h"
#include "dispatch/operations.h"
#include "ops/gemm/cublaslt.h"
#include "ops/gemm/describe.h"

namespace gemmsmith::ops {
namespace {

void require_packed_values(const Argument& values, const char* form) {
    values.require_rank(2, form);
    values.require_dtype({DType::kInt8, DType::kUInt8}, "Pass the FP4 values packed two to a byte.");
    if (values.columns() % 16 != 0 || 2 * values.columns() > kMaxExtent) {
        refuse(values.call(), values.name(), " has shape ", values.shape(), ", so K is ", 2 * values.columns(),
               ", but it must be a multiple of 32, up to ", kMaxExtent, ". Pad it with zeros, or split the call.");
    }
}

bool is_contiguous(const TiledScales& scales) {
    std::int64_t packed = 1;
    for (std::size_t dimension = scales.strides.size(); dimension-- > 0;) {
        if (scales.shape[dimension] > 1 && scales.strides[dimension] != packed) {
            return false;
        }
        packed *= scales.shape[dimension];
    }
    return true;
}

// The scales as one vector, which is the other form that a caller may give them in.
Tensor flattened(const TiledScales& scales, const Argument& values) {
    const std::int64_t blocks = 2 * values.columns() / kNvfp4.block_k;
    const std::array<std::int64_t, 5> tiled = {ceil_div(values.rows(), kNvfp4TileRows),
                                               ceil_div(blocks, kNvfp4TileBlocks), 32, 4, 4};
    const std::int64_t count = tiled[0] * tiled[1] * kNvfp4TileRows * kNvfp4TileBlocks;
    if (!std::ranges::equal(scales.shape, tiled) && !std::ranges::equal(scales.shape, std::array{count})) {
        refuse(values.call(), values.name(), "'s scales have shape ", List{scales.shape}, ", but ", values.name(),
               " is ", values.shape(), ", which needs ", List{tiled},
               ". Pad them to tiles of 128 rows by 4 blocks, in cuBLASLt's order.");
    }
    if (!is_contiguous(scales)) {
        refuse(values.call(), values.name(), "'s scales have strides ", List{scales.strides},
               ", but must be contiguous. Pass a contiguous copy.");
    }
    Tensor flat = scales.start;
    flat.rank = 1;
    flat.shape = {count};
    flat.strides = {1};
    return flat;
}

Operand checked_nvfp4(const Argument& values, const TiledScales& tiled, const Outputs& outputs) {
    const Matrix matrix = outputs.input(values);
    if (matrix.column_stride != 1 || matrix.row_stride != values.columns()) {
        refuse(values.call(), values.name(), " has strides ", values.strides(),
               ", but must be contiguous. Pass a contiguous copy.");
    }
    const std::optional<Tensor> flat = flattened(tiled, values);
    const Argument scales = values.scales(flat);
    scales.require(1, "1-D", {DType::kUInt8, DType::kInt8, DType::kE4M3}, values, "Convert it to float8_e4m3fn first.");
    return {.values = matrix, .scales = outputs.input(scales), .format = kNvfp4};
}

}  // namespace

void cublaslt_nvfp4_gemm_nt(const GemmArguments& arguments, const TiledScales& a_scales, const TiledScales& b_scales,
                            const CallContext& context) {
    const Argument a(kNvfp4GemmName, "a", arguments.a);
    const Argument b(kNvfp4GemmName, "b", arguments.b);
    const Argument d(kNvfp4GemmName, "d", arguments.d);
    require_packed_values(a, "[M, K / 2]");
    require_packed_values(b, "[N, K / 2]");
    b.require_device_of(a);
    d.require(2, "[M, N]", kFloatTypes, a);
    require_matching_sizes({a, b, d});
    std::optional<GemmProblem> problem = describe_output(d, arguments, 2 * a.columns());
    if (!problem) {
        return;
    }
    problem->a.format = problem->b.format = kNvfp4;  // also without K, since the format needs a Blackwell GPU
    if (problem->k > 0) {
        problem->a = checked_nvfp4(a, a_scales, d);
        problem->b = checked_nvfp4(b, b_scales, d);
    }
    dispatch::run_in_cublaslt(*problem, context);
}

}  // namespace gemmsmith::ops
