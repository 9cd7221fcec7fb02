// NVFP4 as a BF16 GEMM. A value times its scale has at most six significant bits, so BF16 holds it exactly.
#include <vector>

#include "backends/cpu/float_formats.h"
#include "backends/cpu/gemm.h"
#include "backends/cpu/operations.h"
#include "kernels/common/arithmetic.h"

namespace gemmsmith::cpu {
namespace {

// A tile of scales is [32, 4, 4]: the row within its quarter, the quarter, and the block.
float scale_of(const Nvfp4Operand& operand, std::int64_t row, std::int64_t block, std::int64_t blocks) {
    constexpr int kRows = Nvfp4Operand::kTileRows;
    constexpr int kBlocks = Nvfp4Operand::kTileBlocks;
    const std::int64_t tile = row / kRows * ceil_div(blocks, kBlocks) + block / kBlocks;
    const std::int64_t line = row % 32 * 4 + row % kRows / 32;
    return from_e4m3(operand.scales[(tile * kRows + line) * kBlocks + block % kBlocks] & 0x7FU);
}

std::vector<std::uint16_t> decoded(const Nvfp4Operand& operand, std::int64_t rows, std::int64_t k) {
    std::vector<std::uint16_t> values(rows * k);
    const std::int64_t blocks = k / Nvfp4Operand::kBlock;
    for (std::int64_t block = 0; block < rows * blocks; ++block) {
        const float scale = scale_of(operand, block / blocks, block % blocks, blocks);
        for (std::int64_t i = block * Nvfp4Operand::kBlock; i < (block + 1) * Nvfp4Operand::kBlock; ++i) {
            const std::uint32_t code = (operand.values[i / 2] >> (i % 2 * 4)) & 0xFU;
            values[i] = to_bf16(finite_value<2, 1>(code) * scale);
        }
    }
    return values;
}

}  // namespace

void run(const Nvfp4Problem& problem) {
    GemmProblem gemm = problem.product;
    std::vector<std::uint16_t> a = decoded(problem.a, gemm.m, gemm.k);
    std::vector<std::uint16_t> b = decoded(problem.b, gemm.n, gemm.k);
    gemm.a.values = {.data = a.data(), .dtype = DType::kBF16, .row_stride = gemm.k, .column_stride = 1};
    gemm.b.values = {.data = b.data(), .dtype = DType::kBF16, .row_stride = gemm.k, .column_stride = 1};
    gemm.a.format = gemm.b.format = {.element = DType::kBF16};
    run_gemm(gemm);
}

}  // namespace gemmsmith::cpu
