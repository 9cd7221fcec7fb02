// The output of each piece is cut into tiles, and one thread computes each from start to end. For every K block it
// decodes the tile's rows of A to FP32, then a strip of B at a time, and adds their scaled product to the tile's sums.
#include "backends/cpu/gemm.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <memory>
#include <vector>

#include "backends/cpu/block_product.h"
#include "backends/cpu/matrix_io.h"
#include "backends/cpu/subproblems.h"
#include "backends/cpu/threads.h"
#include "core/os/cores.h"
#include "core/settings.h"
#include "kernels/common/arithmetic.h"
#include "kernels/common/ue8m0.h"

namespace gemmsmith::cpu {
namespace {

// Larger tiles decode each value less often. These keep a thread's buffers within a 512 KiB cache.
constexpr int kMaxTileRows = 256;
constexpr int kMaxTileColumns = 256;

// Costs are counted in multiply-adds. Decoding a value takes about as long as 32 of them, and starting a thread about
// a tenth of kCostPerThread.
constexpr double kDecodeCost = 32;
constexpr double kCostPerThread = 16e6;

struct alignas(64) TileBuffers {
    std::array<float, std::size_t{kMaxTileRows} * kScaleBlock> a;
    std::array<float, std::size_t{kScaleBlock} * kStripWidth> b;
    std::array<float, std::size_t{kMaxTileRows} * kMaxTileColumns> sums;  // [strip, row, column in the strip]
    std::array<float, kMaxTileRows> a_scales;
    std::array<float, kStripWidth> b_scales;
};

// The scale of each row of `window`, which lies within one K block.
void load_scales(const Operand& operand, const Window& window, float* out) {
    if (operand.scales.data == nullptr) {
        std::fill_n(out, window.rows, 1.0F);
        return;
    }
    const Matrix& scales = operand.scales;
    const bool packed = scales.dtype == DType::kInt32;
    const std::int64_t block = window.column / operand.k_per_scale;
    const std::int64_t column = packed ? block / kScalesPerWord : block;
    for (int row = 0; row < window.rows; ++row) {
        const auto scale_row = static_cast<int>((window.row + row) / operand.rows_per_scale);
        const std::int64_t index = (operand.shuffled_scales ? shuffled_row(scale_row) : scale_row) * scales.row_stride +
                                   column * scales.column_stride;
        u32 bits = 0;
        std::memcpy(&bits, static_cast<const u32*>(scales.data) + index, sizeof(bits));
        out[row] = std::bit_cast<float>(packed ? unpacked_scale(bits, static_cast<int>(block % kScalesPerWord)) : bits);
    }
}

// Adds the tile of one group's product to workspace.sums.
void add_product(const GemmProblem& problem, std::int64_t group, const Window& tile, TileBuffers& buffers) {
    const AddBlockProduct add_block_product = block_product_versions().back();
    const Matrix a_values = shifted(problem.a.values, group, 0, 0);
    const Matrix b_values = shifted(problem.b.values, group, 0, 0);
    const int step = std::min(problem.a.k_per_scale, problem.b.k_per_scale);
    for (std::int64_t k = 0; k < problem.k; k += step) {
        const int depth = static_cast<int>(std::min<std::int64_t>(step, problem.k - k));
        const Window a{.row = tile.row, .column = k, .rows = tile.rows, .columns = depth};
        load_factors(a_values, a, buffers.a.data(), kScaleBlock, 1);
        load_scales(problem.a, a, buffers.a_scales.data());
        for (int column = 0; column < tile.columns; column += kStripWidth) {
            const int width = std::min(kStripWidth, tile.columns - column);
            if (width < kStripWidth) {  // the columns past the edge are computed too, and never stored
                buffers.b.fill(0);
                buffers.b_scales.fill(0);
            }
            const Window b{.row = tile.column + column, .column = k, .rows = width, .columns = depth};
            load_factors(b_values, b, buffers.b.data(), 1, kStripWidth);
            load_scales(problem.b, b, buffers.b_scales.data());
            add_block_product({.a = buffers.a.data(),
                               .a_scales = buffers.a_scales.data(),
                               .b = buffers.b.data(),
                               .b_scales = buffers.b_scales.data(),
                               .sums = buffers.sums.data() + std::ptrdiff_t{column} * tile.rows,
                               .rows = tile.rows,
                               .depth = depth});
        }
    }
}

// Leaves the tile's product in workspace.sums.
void multiply(const GemmProblem& problem, const Window& tile, TileBuffers& buffers) {
    std::fill_n(buffers.sums.begin(), tile.rows * round_up(tile.columns, kStripWidth), 0.0F);
    for (std::int64_t group = 0; group < problem.groups.count; ++group) {
        add_product(problem, group, tile, buffers);
    }
}

// Adds a multiple of one row of `matrix`, if it is present, to `values`.
void add_row(float factor, const Matrix& matrix, const Window& row, float* values) {
    if (matrix.data == nullptr) {
        return;
    }
    std::array<float, kMaxTileColumns> addends;
    load(matrix, row, addends.data(), 0, 1);
    for (int column = 0; column < row.columns; ++column) {
        values[column] += factor * addends[column];
    }
}

// Stores a row of the product, in runs of columns that no gap divides.
void store_around_gaps(const GemmProblem& problem, const Window& row, const float* values) {
    const auto place = [&](int column) { return problem.gaps.place(static_cast<int>(row.column) + column); };
    for (int first = 0, end = 0; first < row.columns; first = end) {
        end = problem.gaps.mid == 0 ? row.columns : first + 1;
        while (end < row.columns && place(end) == place(end - 1) + 1) {
            ++end;
        }
        store_row(values + first, end - first, problem.d, row.row, place(first));
    }
}

// d = beta * c + alpha * sum + bias, in FP32, then rounded to d's type.
void finish(const GemmProblem& problem, const Window& tile, const TileBuffers& buffers) {
    std::array<float, kMaxTileColumns> values;
    for (int row = 0; row < tile.rows; ++row) {
        for (int column = 0; column < tile.columns; column += kStripWidth) {
            const float* sums = &buffers.sums[column * tile.rows + row * kStripWidth];
            for (int j = 0; j < kStripWidth; ++j) {
                values[column + j] = problem.alpha * sums[j];
            }
        }
        const Window line{.row = tile.row + row, .column = tile.column, .rows = 1, .columns = tile.columns};
        add_row(problem.beta, problem.c, line, values.data());
        add_row(1, problem.bias, {.column = tile.column, .rows = 1, .columns = tile.columns}, values.data());
        store_around_gaps(problem, line, values.data());
    }
}

double cost_of(const Subproblem& subproblem, const GemmProblem& problem) {
    const std::int64_t products = problem.groups.kind == Grouping::kSummed ? problem.groups.count : 1;
    const auto m = static_cast<double>(subproblem.rows.length);
    const auto n = static_cast<double>(problem.n);
    const auto k = static_cast<double>(products * subproblem.k.length);
    return m * n * k + kDecodeCost * (m * k + n * k + m * n);
}

int threads_for(double cost) {
    const double worthwhile = cost / kCostPerThread;
    return worthwhile < 2 ? 1 : static_cast<int>(std::min<double>(worthwhile, usable_cores()));
}

// Tiles of even size, as large as they can be while every thread has some.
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

// The tiles of all pieces in one list, so that threads start once and share many small groups.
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

    // The window is counted from the piece's first row.
    [[nodiscard]] std::pair<Subproblem, Window> tile(std::int64_t index) const {
        const Entry& entry = *std::prev(std::ranges::upper_bound(entries_, index, {}, &Entry::first_tile));
        return {entry.subproblem, entry.tiling.tile(index - entry.first_tile)};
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

void compute(const GemmProblem& problem) {
    const Schedule schedule(problem);
    // Taken first, so that running out of memory leaves the output untouched.
    std::vector<std::unique_ptr<TileBuffers>> thread_buffers(schedule.threads());
    for (auto& buffers : thread_buffers) {
        buffers = std::make_unique_for_overwrite<TileBuffers>();
    }
    parallel_for(schedule.tiles(), schedule.threads(), [&](int worker, std::int64_t index) {
        const auto [subproblem, tile] = schedule.tile(index);
        const GemmProblem plain = plain_problem(problem, subproblem);
        multiply(plain, tile, *thread_buffers[worker]);
        finish(plain, tile, *thread_buffers[worker]);
    });
}

void run_gemm(const GemmProblem& problem) {
    compute(problem);
    ++counters.cpu_calls;
}

}  // namespace gemmsmith::cpu
