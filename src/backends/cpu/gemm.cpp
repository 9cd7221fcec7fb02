// Each subproblem's output is cut into tiles, and one thread computes a tile from start to end. For every K block it
// decodes the tile's rows of a to FP32, then one strip of b at a time, and adds their scaled product to the
// accumulator.
#include "backends/cpu/gemm.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <memory>
#include <vector>

#include "backends/cpu/matrix_io.h"
#include "backends/cpu/microkernel.h"
#include "backends/cpu/operations.h"
#include "backends/cpu/subproblems.h"
#include "backends/cpu/threads.h"
#include "backends/generic/gemm_params.h"
#include "core/settings.h"
#include "kernels/common/arithmetic.h"

namespace gemmsmith::cpu {
namespace {

// Larger tiles decode each value less often. These keep a thread's buffers within a 512 KiB cache.
constexpr int kMaxTileRows = 256;
constexpr int kMaxTileColumns = 256;

struct alignas(64) TileBuffers {
    std::array<float, std::size_t{kMaxTileRows} * kScaleBlock> a;
    std::array<float, std::size_t{kScaleBlock} * kStripWidth> b;
    std::array<float, std::size_t{kMaxTileRows} * kMaxTileColumns> accumulator;  // [strip, row, column in the strip]
    std::array<float, kMaxTileRows> a_scales;
    std::array<float, kStripWidth> b_scales;
};

// Interleaving gate and up moves the rows of b, but a scale that several rows share stays where it was.
int scale_owner(const GemmProblem& problem, int b_row) {
    const bool moved =
        problem.epilogue.swiglu && problem.epilogue.swiglu->interleaved && problem.b.format.block_rows > 1;
    return moved ? deinterleaved_row(b_row, static_cast<int>(problem.n)) : b_row;
}

// Adds one group's a times b to the tile's accumulator.
void mainloop(const GemmProblem& problem, const Subproblem& subproblem, std::int64_t group, const Region& tile,
              TileBuffers& buffers) {
    const Microkernel microkernel = microkernels().back();
    Operand a = problem.a;
    Operand b = problem.b;
    a.values = shifted(a.values, group, 0, 0);
    b.values = shifted(b.values, group, 0, 0);
    const int block_k = a.format.has_mx_blocks() || b.format.has_mx_blocks() ? kMxScaleBlock : kScaleBlock;
    for (int k = 0; k < problem.k; k += block_k) {
        const int depth = std::min(block_k, static_cast<int>(problem.k) - k);
        load_values(a, {tile.row, first_column(a, subproblem) + k, tile.rows, depth}, buffers.a.data(), kScaleBlock, 1);
        for (int row = 0; row < tile.rows; ++row) {
            buffers.a_scales[row] = scale_of(a, static_cast<int>(tile.row) + row, k);
        }
        for (int column = 0; column < tile.columns; column += kStripWidth) {
            const int first = static_cast<int>(tile.column) + column;
            const int width = std::min(kStripWidth, tile.columns - column);
            if (width < kStripWidth) {  // the columns past the edge are computed too, and never stored
                buffers.b.fill(0);
                buffers.b_scales.fill(0);
            }
            load_values(b, {first, first_column(b, subproblem) + k, width, depth}, buffers.b.data(), 1, kStripWidth);
            for (int row = 0; row < width; ++row) {
                buffers.b_scales[row] = scale_of(b, scale_owner(problem, first + row), k);
            }
            microkernel({.a = buffers.a.data(),
                         .a_scales = buffers.a_scales.data(),
                         .b = buffers.b.data(),
                         .b_scales = buffers.b_scales.data(),
                         .accumulator = buffers.accumulator.data() + std::ptrdiff_t{column} * tile.rows,
                         .rows = tile.rows,
                         .depth = depth});
        }
    }
}

// Runs the epilogue in FP32, and rounds its result to d's type.
void store_tile(const GemmProblem& problem, const Region& tile, const TileBuffers& buffers) {
    const Epilogue& epilogue = problem.epilogue;
    // An absent bias or c counts as -0, which changes no sum, not even the sign of a zero.
    std::array<float, kMaxTileColumns> bias;
    bias.fill(-0.0F);
    std::array<float, kMaxTileColumns> c = bias;
    const float beta = epilogue.c.data != nullptr ? epilogue.beta : 1;
    if (epilogue.bias.data != nullptr) {
        load(epilogue.bias, {.column = tile.column, .rows = 1, .columns = tile.columns}, bias.data(), 0, 1);
    }
    for (int row = 0; row < tile.rows; ++row) {
        const Region line{.row = tile.row + row, .column = tile.column, .rows = 1, .columns = tile.columns};
        if (epilogue.c.data != nullptr) {
            load(epilogue.c, line, c.data(), 0, 1);
        }
        std::array<float, kMaxTileColumns> values;
        for (int j = 0; j < tile.columns; ++j) {
            const float accumulator =
                buffers.accumulator[(j / kStripWidth * tile.rows + row) * kStripWidth + j % kStripWidth];
            values[j] =
                with_residual(epilogue_value(accumulator, epilogue.alpha, bias[j], epilogue.activation), c[j], beta);
        }
        const int run = epilogue.gaps.mid == 0 ? tile.columns : 1;  // columns that are certainly neighbours in d
        for (int j = 0; j < tile.columns; j += run) {
            store_row(&values[j], run, problem.d, line.row, epilogue.gaps.place(static_cast<int>(tile.column) + j));
        }
    }
}

double cost_of(const Subproblem& subproblem, const GemmProblem& problem) {
    const std::int64_t terms = problem.groups.kind == Grouping::kSummed ? problem.groups.count : 1;
    const auto m = static_cast<double>(subproblem.rows.length);
    const auto n = static_cast<double>(problem.n);
    const auto k = static_cast<double>(terms * subproblem.k.length);
    return m * n * k + kDecodeCost * (m * k + n * k + m * n);
}

struct Task {
    const Subproblem* subproblem;
    Region tile;
};

// Cuts a subproblem into tiles of about equal size, as large as they can be while each of `threads` gets one.
void add_tasks(std::vector<Task>& tasks, const Subproblem& subproblem, std::int64_t n, std::int64_t threads) {
    const std::int64_t m = subproblem.rows.length;
    const std::int64_t tiles_m = ceil_div(m, kMaxTileRows);
    const std::int64_t tiles_n = round_up(ceil_div(n, kMaxTileColumns), ceil_div(threads, tiles_m));
    const std::int64_t rows = ceil_div(m, tiles_m);
    const std::int64_t columns = round_up(ceil_div(n, tiles_n), kStripWidth);
    for (std::int64_t column = 0; column < n; column += columns) {
        for (std::int64_t row = 0; row < m; row += rows) {
            tasks.push_back({&subproblem,
                             {subproblem.rows.first + row, column, static_cast<int>(std::min(rows, m - row)),
                              static_cast<int>(std::min(columns, n - column))}});
        }
    }
}

}  // namespace

void compute_ungated(const GemmProblem& problem) {
    // All subproblems share one list of tiles, so that threads start only once however many small groups there are.
    const std::vector<Subproblem> subproblems = subproblems_of(problem);
    double cost = 0;
    for (const Subproblem& subproblem : subproblems) {
        cost += cost_of(subproblem, problem);
    }
    const int threads = threads_for(cost);
    std::vector<Task> tasks;
    for (const Subproblem& subproblem : subproblems) {
        add_tasks(tasks, subproblem, problem.n,
                  static_cast<int>(std::ceil(cost_of(subproblem, problem) / cost * threads)));
    }
    const int workers = clamp_to(std::ssize(tasks), threads);
    // Allocated first, so that running out of memory leaves the output untouched.
    const auto worker_buffers = std::make_unique_for_overwrite<TileBuffers[]>(workers);  // NOLINT(*-avoid-c-arrays)
    parallel_for(std::ssize(tasks), workers, [&](int worker, std::int64_t index) {
        const auto& [subproblem, tile] = tasks[index];
        const GemmProblem plain = plain_problem(problem, *subproblem);
        TileBuffers& buffers = worker_buffers[worker];
        std::fill_n(buffers.accumulator.begin(), tile.rows * round_up(tile.columns, kStripWidth), 0.0F);
        for (std::int64_t group = 0; group < plain.groups.count; ++group) {
            mainloop(plain, *subproblem, group, tile, buffers);
        }
        store_tile(plain, tile, buffers);
    });
}

void run_gemm(const GemmProblem& problem) {
    if (problem.epilogue.swiglu) {
        std::vector<u16> gate_and_up(problem.m * problem.n);
        GemmProblem ungated = problem;
        ungated.d = {.data = gate_and_up.data(), .dtype = DType::kBF16, .row_stride = problem.n, .column_stride = 1};
        compute_ungated(ungated);
        run(generic::gating_step_of(problem, ungated.d));
    } else {
        compute_ungated(problem);
    }
    ++counters.cpu_calls;
}

}  // namespace gemmsmith::cpu
