// NVFP4 as a BF16 GEMM. A value times its scale has at most six significant bits, so BF16 holds it exactly.
#include <vector>

#include "backends/cpu/float_formats.h"
#include "backends/cpu/gemm.h"
#include "backends/cpu/operations.h"
#include "core/problems/nvfp4.h"
#include "kernels/common/arithmetic.h"

namespace gemmsmith::cpu {
namespace {

// A tile of scales is [32, 4, 4]: the row within its quarter of the tile, the quarter, and the block.
float tiled_scale(const u8* scales, std::int64_t row, std::int64_t block, std::int64_t blocks) {
    const std::int64_t tile = row / kNvfp4TileRows * ceil_div(blocks, kNvfp4TileBlocks) + block / kNvfp4TileBlocks;
    const std::int64_t line = row % 32 * 4 + row % kNvfp4TileRows / 32;
    return from_e4m3(scales[(tile * kNvfp4TileRows + line) * kNvfp4TileBlocks + block % kNvfp4TileBlocks] & 0x7FU);
}

// Points the operand at its decoded values, which the result owns.
std::vector<u16> decode(Operand& operand, std::int64_t rows, std::int64_t k) {
    std::vector<u16> values(rows * k);
    const auto* codes = static_cast<const u8*>(operand.values.data);
    const std::int64_t blocks = k / kNvfp4.block_k;
    for (std::int64_t block = 0; block < rows * blocks; ++block) {
        const float scale =
            tiled_scale(static_cast<const u8*>(operand.scales.data), block / blocks, block % blocks, blocks);
        for (std::int64_t i = block * kNvfp4.block_k; i < (block + 1) * kNvfp4.block_k; ++i) {
            values[i] = to_bf16(from_e2m1(codes[i / 2] >> (i % 2 * 4)) * scale);
        }
    }
    operand = {.values = {.data = values.data(), .dtype = DType::kBF16, .row_stride = k, .column_stride = 1},
               .format = {.element = DType::kBF16}};
    return values;
}

}  // namespace

void run_nvfp4_gemm(GemmProblem problem) {
    const std::vector<u16> a = decode(problem.a, problem.m, problem.k);
    const std::vector<u16> b = decode(problem.b, problem.n, problem.k);
    run_gemm(problem);
}

}  // namespace gemmsmith::cpu
