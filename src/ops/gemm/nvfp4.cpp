#include "ops/gemm/nvfp4.h"

#include <algorithm>
#include <array>

#include "backends/cpu/nvfp4.h"
#include "backends/cublaslt/cublaslt.h"
#include "core/problems/nvfp4.h"
#include "kernels/common/arithmetic.h"
#include "ops/args/gemm_parts.h"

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
    const std::int64_t blocks = 2 * values.columns() / Nvfp4Operand::kBlock;
    const std::array<std::int64_t, 5> tiled = {ceil_div(values.rows(), Nvfp4Operand::kTileRows),
                                               ceil_div(blocks, Nvfp4Operand::kTileBlocks), 32, 4, 4};
    const std::int64_t count = tiled[0] * tiled[1] * Nvfp4Operand::kTileRows * Nvfp4Operand::kTileBlocks;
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

Nvfp4Operand checked_operand(const Argument& values, const char* scales_name, const TiledScales& tiled,
                             const Argument& d) {
    const Matrix matrix = checked_input(values, d);
    if (matrix.column_stride != 1 || matrix.row_stride != values.columns()) {
        refuse(values.call(), values.name(), " has strides ", values.strides(),
               ", but must be contiguous. Pass a contiguous copy.");
    }
    const Tensor flat = flattened(tiled, values);
    const Argument scales(values.call(), scales_name, flat);
    scales.require_dtype({DType::kUInt8, DType::kInt8, DType::kE4M3}, "Convert it to float8_e4m3fn first.");
    scales.require_device_of(values);
    return {.values = static_cast<const std::uint8_t*>(matrix.data),
            .scales = static_cast<const std::uint8_t*>(checked_input(scales, d).data)};
}

}  // namespace

void cublaslt_nvfp4_gemm_nt(const CublasLtArguments& arguments, const TiledScales& a_scales,
                            const TiledScales& b_scales, const CallContext& context) {
    const Argument a(kNvfp4GemmName, "a", arguments.a);
    const Argument b(kNvfp4GemmName, "b", arguments.b);
    const Argument d(kNvfp4GemmName, "d", arguments.d);
    require_packed_values(a, "[M, K / 2]");
    require_packed_values(b, "[N, K / 2]");
    d.require_rank(2, "[M, N]");
    d.require_dtype({DType::kBF16, DType::kFP16, DType::kFP32});
    b.require_device_of(a);
    d.require_device_of(a);
    const GemmTensors tensors{a, b, d};
    require_product(tensors);
    const std::optional<GemmProblem> product = checked_output(tensors, {.c = arguments.c}, 2 * a.columns());
    if (!product) {
        return;
    }
    Nvfp4Problem problem{.product = *product};
    if (product->k > 0) {
        problem.a = checked_operand(a, "a's scale tensor", a_scales, d);
        problem.b = checked_operand(b, "b's scale tensor", b_scales, d);
    }
    if (product->device.kind == Device::Kind::kCpu) {
        cpu::run_nvfp4_gemm(problem);
    } else {
        engine::run_in_cublaslt(problem, context);
    }
}

}  // namespace gemmsmith::ops
