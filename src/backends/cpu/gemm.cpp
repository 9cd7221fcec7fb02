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
#include "core/settings.h"
#include "core/view_of.h"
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
void mainloop(const GemmProblem& problem, const Subproblem& subproblem, std::int64_t group, const Window& tile,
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

// Stores one row of a tile, in runs of columns that no gap of d divides.
void store_around_gaps(const GemmProblem& problem, const Window& row, const float* values) {
    const ColumnGaps& gaps = problem.epilogue.gaps;
    const auto place = [&](int column) { return gaps.place(static_cast<int>(row.column) + column); };
    for (int first = 0, end = 0; first < row.columns; first = end) {
        end = gaps.mid == 0 ? row.columns : first + 1;
        while (end < row.columns && place(end) == place(end - 1) + 1) {
            ++end;
        }
        store_row(values + first, end - first, problem.d, row.row, place(first));
    }
}

// Runs the epilogue in FP32, and rounds its result to d's type.
void store_tile(const GemmProblem& problem, const Window& tile, const TileBuffers& buffers) {
    const Epilogue& epilogue = problem.epilogue;
    // The rows of an absent term stay -0, which changes no sum, not even the sign of a zero.
    std::array<float, kMaxTileColumns> bias;
    bias.fill(-0.0F);
    std::array<float, kMaxTileColumns> c = bias;
    if (epilogue.bias.data != nullptr) {
        load(epilogue.bias, {.column = tile.column, .rows = 1, .columns = tile.columns}, bias.data(), 0, 1);
    }
    for (int row = 0; row < tile.rows; ++row) {
        const Window line{.row = tile.row + row, .column = tile.column, .rows = 1, .columns = tile.columns};
        if (epilogue.c.data != nullptr) {
            load(epilogue.c, line, c.data(), 0, 1);
        }
        std::array<float, kMaxTileColumns> values;
        for (int j = 0; j < tile.columns; ++j) {
            const float accumulator =
                buffers.accumulator[(j / kStripWidth * tile.rows + row) * kStripWidth + j % kStripWidth];
            values[j] = epilogue.alpha * accumulator + epilogue.beta * c[j] + bias[j];
        }
        store_around_gaps(problem, line, values.data());
    }
}

double cost_of(const Subproblem& subproblem, const GemmProblem& problem) {
    const std::int64_t terms = problem.groups.kind == Grouping::kSummed ? problem.groups.count : 1;
    const auto m = static_cast<double>(subproblem.rows.length);
    const auto n = static_cast<double>(problem.n);
    const auto k = static_cast<double>(terms * subproblem.k.length);
    return m * n * k + kDecodeCost * (m * k + n * k + m * n);
}

// Cuts an m x n output into tiles of about equal size, as large as they can be while every thread gets one.
class Tiling {
public:
    Tiling(std::int64_t m, std::int64_t n, int threads) : m_(m), n_(n) {
        const std::int64_t down = ceil_div(m, kMaxTileRows);
        const std::int64_t across = round_up(ceil_div(n, kMaxTileColumns), ceil_div<std::int64_t>(threads, down));
        rows_ = ceil_div(m, down);
        columns_ = round_up(ceil_div(n, across), kStripWidth);
    }

    [[nodiscard]] std::int64_t count() const { return ceil_div(m_, rows_) * ceil_div(n_, columns_); }

    [[nodiscard]] Window tile(std::int64_t index) const {
        const std::int64_t down = ceil_div(m_, rows_);
        const std::int64_t row = index % down * rows_;
        const std::int64_t column = index / down * columns_;
        return {.row = row,
                .column = column,
                .rows = static_cast<int>(std::min(rows_, m_ - row)),
                .columns = static_cast<int>(std::min(columns_, n_ - column))};
    }

private:
    std::int64_t m_;
    std::int64_t n_;
    std::int64_t rows_;
    std::int64_t columns_;
};

// The tiles of all subproblems in one list, so that threads start only once however many small groups there are.
class Schedule {
public:
    explicit Schedule(const GemmProblem& problem) {
        const std::vector<Subproblem> subproblems = subproblems_of(problem);
        double cost = 0;
        for (const Subproblem& subproblem : subproblems) {
            cost += cost_of(subproblem, problem);
        }
        threads_ = threads_for(cost);
        entries_.reserve(subproblems.size());
        for (const Subproblem& subproblem : subproblems) {
            const auto share = static_cast<int>(std::ceil(cost_of(subproblem, problem) / cost * threads_));
            const Tiling tiling(subproblem.rows.length, problem.n, share);
            entries_.push_back({.subproblem = subproblem, .tiling = tiling, .first_tile = tiles_});
            tiles_ += tiling.count();
        }
    }

    [[nodiscard]] std::int64_t tiles() const { return tiles_; }
    [[nodiscard]] int threads() const { return static_cast<int>(std::min<std::int64_t>(threads_, tiles_)); }

    [[nodiscard]] std::pair<Subproblem, Window> tile(std::int64_t index) const {
        const Entry& entry = *std::prev(std::ranges::upper_bound(entries_, index, {}, &Entry::first_tile));
        Window tile = entry.tiling.tile(index - entry.first_tile);
        tile.row += entry.subproblem.rows.first;
        return {entry.subproblem, tile};
    }

private:
    struct Entry {
        Subproblem subproblem;
        Tiling tiling;
        std::int64_t first_tile;
    };

    std::vector<Entry> entries_;
    std::int64_t tiles_ = 0;
    int threads_ = 1;
};

}  // namespace

void compute_ungated(const GemmProblem& problem) {
    const Schedule schedule(problem);
    // Allocated first, so that running out of memory leaves the output untouched.
    std::vector<std::unique_ptr<TileBuffers>> thread_buffers(schedule.threads());
    for (auto& buffers : thread_buffers) {
        buffers = std::make_unique_for_overwrite<TileBuffers>();
    }
    parallel_for(schedule.tiles(), schedule.threads(), [&](int worker, std::int64_t index) {
        const auto [subproblem, tile] = schedule.tile(index);
        const GemmProblem plain = plain_problem(problem, subproblem);
        TileBuffers& buffers = *thread_buffers[worker];
        std::fill_n(buffers.accumulator.begin(), tile.rows * round_up(tile.columns, kStripWidth), 0.0F);
        for (std::int64_t group = 0; group < plain.groups.count; ++group) {
            mainloop(plain, subproblem, group, tile, buffers);
        }
        store_tile(plain, tile, buffers);
    });
}

void compute(const GemmProblem& problem) {
    if (!problem.epilogue.swiglu) {
        compute_ungated(problem);
        return;
    }
    // A gated GEMM is defined to give the bits of a BF16 GEMM followed by the SwiGLU step.
    const Swiglu& swiglu = *problem.epilogue.swiglu;
    std::vector<u16> gate_and_up(problem.m * problem.n);
    GemmProblem ungated = problem;
    ungated.d = {.data = gate_and_up.data(), .dtype = DType::kBF16, .row_stride = problem.n, .column_stride = 1};
    compute_ungated(ungated);
    const auto columns = static_cast<int>(problem.n / 2);
    for (const Subproblem& subproblem : subproblems_of(problem)) {
        const Span& rows = subproblem.rows;
        const auto from = [&](const Matrix& matrix, int column = 0) {
            return view_of(shifted(matrix, 0, rows.first, column));
        };
        run(SwigluStep{.gating = {.h = {.values = from(problem.d),
                                        .scales = from(swiglu.d_scales),
                                        .columns = columns,
                                        .ue8m0 = swiglu.ue8m0},
                                  .row_weights = swiglu.row_weights + rows.first,
                                  .clamp = swiglu.clamp,
                                  .interleaved = swiglu.interleaved},
                       .gate = from(ungated.d),
                       .up = from(ungated.d, swiglu.interleaved ? kInterleavedRun : columns),
                       .rows = &rows.length});
    }
}

void run_gemm(const GemmProblem& problem) {
    compute(problem);
    ++counters.cpu_calls;
}

}  // namespace gemmsmith::cpu
