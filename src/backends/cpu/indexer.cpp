// Each row of logits is cut into slabs of columns, and one thread computes each slab. It decodes the query once, and
// then multiplies all of its heads by a strip of keys at a time.
#include "backends/cpu/indexer.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <vector>

#include "backends/cpu/block_product.h"
#include "backends/cpu/float_formats.h"
#include "backends/cpu/matrix_io.h"
#include "backends/cpu/subproblems.h"
#include "backends/cpu/threads.h"
#include "core/os/cores.h"
#include "core/settings.h"
#include "kernels/common/ue8m0.h"

namespace gemmsmith::cpu {
namespace {

constexpr int kPanelColumns = 2048;
constexpr int kMaxBlocks = kMaxHeadSize / kScaleBlock;  // of a head, as the block product takes them

// Costs are counted in multiply-adds, as for a GEMM.
constexpr double kDecodeCost = 32;
constexpr double kCostPerThread = 16e6;

// Puts the scaled value of element i of a head or a key at out[i * step].
void load_fp4(const void* values, const void* scales, int size, float* out, std::ptrdiff_t step) {
    const auto* bytes = static_cast<const u8*>(values);
    const u32 word = *static_cast<const u32*>(scales);
    for (int i = 0; i < size; ++i) {
        const auto scale = std::bit_cast<float>(unpacked_scale(word, i / kMxScaleBlock));
        out[i * step] = finite_value<2, 1>(bytes[i / 2] >> 4 * (i % 2) & 0xFU) * scale;
    }
}

// One thread's buffers.
class Worker {
public:
    explicit Worker(const IndexerProblem& problem) : problem_(problem) { ones_.fill(1); }

    void compute_panel(int query, int first_column) {
        const int width = std::min(kPanelColumns, problem_.columns - first_column);
        const Span window = window_of_query(problem_, query);
        // From here on, columns are counted from the start of the slab.
        const std::int64_t window_column = (problem_.compressed ? 0 : window.first) - first_column;
        const int begin = clamp_to(window_column, width);
        const int end = clamp_to(window_column + window.length, width);
        if (begin < end) {
            load_query(query);
        }
        for (int column = begin; column < end; column += kStripWidth) {
            const int count = std::min(kStripWidth, end - column);
            load_keys(query, window.first + static_cast<int>(column - window_column), count);
            multiply();
            sum_heads(count, &logits_[column]);
        }
        if (problem_.cleans) {
            std::fill_n(logits_.begin(), begin, kCleanedLogit);
            std::fill_n(logits_.begin() + end, width - end, kCleanedLogit);
            store_row(logits_.data(), width, problem_.logits, query, first_column);
        } else {
            store_row(logits_.data() + begin, end - begin, problem_.logits, query, first_column + begin);
        }
    }

private:
    [[nodiscard]] int blocks() const { return ceil_div(problem_.head_size, kScaleBlock); }
    [[nodiscard]] int depth_of(int block) const {
        return std::min(kScaleBlock, problem_.head_size - block * kScaleBlock);
    }

    void load_query(int query) {
        load(problem_.weights, {.row = query, .rows = 1, .columns = problem_.heads}, weights_.data(), 0, 1);
        const Matrix heads = shifted(problem_.queries, query, 0, 0);
        if (problem_.is_fp4()) {
            for (std::int64_t head = 0; head < problem_.heads; ++head) {
                load_fp4(shifted(heads, 0, head, 0).data, shifted(problem_.query_scales, 0, query, head).data,
                         problem_.head_size, &query_[0][head * kScaleBlock], 1);
            }
            return;
        }
        for (int block = 0; block < blocks(); ++block) {
            const Window part{
                .column = std::int64_t{block} * kScaleBlock, .rows = problem_.heads, .columns = depth_of(block)};
            load(heads, part, query_[block].data(), kScaleBlock, 1);
        }
    }

    // The rest of the strip keeps earlier keys, whose scores are never used.
    void load_keys(int query, int first_key, int count) {
        for (int index = 0; index < count; ++index) {
            const Key key = find_key(problem_, query, first_key + index);
            if (problem_.is_fp4()) {
                load_fp4(key.values, key.scale, problem_.head_size, &keys_[index], kStripWidth);
                scales_[index] = 1;
                continue;
            }
            const Matrix values{.data = const_cast<void*>(key.values), .dtype = DType::kE4M3, .column_stride = 1};
            load(values, {.rows = 1, .columns = problem_.head_size}, &keys_[index], 0, kStripWidth);
            scales_[index] = *static_cast<const float*>(key.scale);
        }
    }

    void multiply() {
        const AddBlockProduct add_block_product = block_product_versions().back();
        std::fill_n(scores_.begin(), problem_.heads * kStripWidth, 0.0F);
        for (int block = 0; block < blocks(); ++block) {
            add_block_product({.a = query_[block].data(),
                               .a_scales = ones_.data(),
                               .b = keys_.data() + std::ptrdiff_t{block} * kScaleBlock * kStripWidth,
                               .b_scales = ones_.data(),
                               .sums = scores_.data(),
                               .rows = problem_.heads,
                               .depth = depth_of(block)});
        }
    }

    // In FP64 each product is exact, so the bits are the same whether or not the compiler fuses it with its sum.
    void sum_heads(int count, float* logits) const {
        std::array<double, kStripWidth> sums{};
        for (int head = 0; head < problem_.heads; ++head) {
            for (int index = 0; index < kStripWidth; ++index) {
                sums[index] += double{weights_[head]} * std::max(scores_[head * kStripWidth + index], 0.0F);
            }
        }
        for (int index = 0; index < count; ++index) {
            logits[index] = static_cast<float>(sums[index] * scales_[index]);
        }
    }

    const IndexerProblem& problem_;
    std::array<std::array<float, std::size_t{kMaxHeads} * kScaleBlock>, kMaxBlocks> query_{};
    std::array<float, std::size_t{kMaxHeadSize} * kStripWidth> keys_{};  // [element, key]
    std::array<float, std::size_t{kMaxHeads} * kStripWidth> scores_{};   // [head, key]
    std::array<float, kMaxHeads> weights_{};
    std::array<float, kStripWidth> scales_{};
    std::array<float, std::max(kMaxHeads, kStripWidth)> ones_{};
    std::array<float, kPanelColumns> logits_{};
};

int threads_for(const IndexerProblem& problem, int queries) {
    double keys = 0;
    for (int query = 0; query < queries; ++query) {
        keys += window_of_query(problem, query).length;
    }
    const double worthwhile = keys * problem.head_size * (problem.heads + kDecodeCost) / kCostPerThread;
    return worthwhile < 2 ? 1 : static_cast<int>(std::min<double>(worthwhile, usable_cores()));
}

}  // namespace

Span window_of_query(const IndexerProblem& problem, int query) {
    const int tokens = problem.windows.tokens;
    return window_of(problem.windows, query / tokens, query % tokens, [](const int& bound) { return bound; });
}

int page_number(const Pages& pages, int request, int index) {
    return *static_cast<const int*>(shifted(pages.table, 0, request, index).data);
}

Key find_key(const IndexerProblem& problem, int query, int key) {
    if (const auto* flat = std::get_if<FlatKeys>(&problem.keys)) {
        return {.values = shifted(flat->values, 0, key, 0).data, .scale = shifted(flat->scales, 0, 0, key).data};
    }
    const auto& pages = std::get<Pages>(problem.keys);
    const int page = clamp_page(page_number(pages, query / problem.windows.tokens, key / pages.size), pages.count);
    const std::int64_t slot = key % pages.size;
    const std::byte* values = static_cast<const std::byte*>(pages.data) + page * pages.stride;
    const std::byte* scales = values + std::int64_t{pages.size} * problem.head_bytes();
    return {.values = values + slot * problem.head_bytes(), .scale = scales + slot * sizeof(float)};
}

void compute_logits(const IndexerProblem& problem) {
    const int queries = problem.windows.requests * problem.windows.tokens;
    const std::int64_t panels = ceil_div<std::int64_t>(problem.columns, kPanelColumns);
    const int threads = threads_for(problem, queries);
    // Taken first, so that running out of memory leaves the output untouched.
    std::vector<Worker> workers;
    workers.reserve(threads);
    for (int thread = 0; thread < threads; ++thread) {
        workers.emplace_back(problem);
    }
    parallel_for(queries * panels, threads, [&](int worker, std::int64_t task) {
        workers[worker].compute_panel(static_cast<int>(task / panels), static_cast<int>(task % panels * kPanelColumns));
    });
}

void run_indexer(const IndexerProblem& problem) {
    compute_logits(problem);
    ++counters.cpu_calls;
}

}  // namespace gemmsmith::cpu
