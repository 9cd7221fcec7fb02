// Each row of logits is cut into panels of columns, and one thread computes each panel. It decodes the query once, and
// then multiplies all of the query's heads by one strip of keys at a time.
#include "backends/cpu/indexer.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <vector>

#include "backends/cpu/matrix_io.h"
#include "backends/cpu/microkernel.h"
#include "backends/cpu/threads.h"
#include "core/settings.h"

namespace gemmsmith::cpu {
namespace {

constexpr int kPanelColumns = 2048;
constexpr int kMaxBlocks = kMaxHeadSize / kScaleBlock;  // K blocks of a head

// Puts the scaled value of element i of an MXFP8 or MXFP4 head or key at out[i * step].
void load_mx(DType element, const void* values, const void* scales, int size, float* out, int step) {
    const Operand operand{.values = {.data = const_cast<void*>(values), .dtype = element, .column_stride = 1},
                          .scales = {.data = const_cast<void*>(scales), .dtype = DType::kInt32},
                          .format = kMxFp4.with_element(element)};
    load_values(operand, {.rows = 1, .columns = size}, out, 0, step);
    for (int first = 0; first < size; first += kMxScaleBlock) {
        const float scale = scale_of(operand, 0, first);
        for (std::ptrdiff_t i = first; i < std::min(size, first + kMxScaleBlock); ++i) {
            out[i * step] *= scale;
        }
    }
}

// Computes panels on one thread, in buffers of its own.
class Worker {
public:
    explicit Worker(const IndexerProblem& problem) : problem_(problem) { ones_.fill(1); }

    void compute_panel(int query, int first_column) {
        const int width = std::min(kPanelColumns, problem_.columns - first_column);
        const Span window = window_of_query(problem_, query);
        // From here on, columns are counted from the start of the panel.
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
        if (problem_.is_mx()) {
            for (std::int64_t head = 0; head < problem_.heads; ++head) {
                load_mx(problem_.queries.dtype, shifted(heads, 0, head, 0).data,
                        shifted(problem_.query_scales, 0, query, head).data, problem_.head_size,
                        &query_[0][head * kScaleBlock], 1);
            }
            return;
        }
        for (int block = 0; block < blocks(); ++block) {
            const Region part{
                .column = std::int64_t{block} * kScaleBlock, .rows = problem_.heads, .columns = depth_of(block)};
            load(heads, part, query_[block].data(), kScaleBlock, 1);
        }
    }

    // If `count` is less than a strip, the rest of it keeps earlier keys, whose scores are computed and never used.
    void load_keys(int query, int first_key, int count) {
        for (int index = 0; index < count; ++index) {
            const Key key = find_key(problem_, query, first_key + index);
            if (problem_.is_mx()) {
                load_mx(problem_.queries.dtype, key.values, key.scale, problem_.head_size, &keys_[index], kStripWidth);
                scales_[index] = 1;
                continue;
            }
            const Matrix values{.data = const_cast<void*>(key.values), .dtype = DType::kE4M3, .column_stride = 1};
            load(values, {.rows = 1, .columns = problem_.head_size}, &keys_[index], 0, kStripWidth);
            scales_[index] = *static_cast<const float*>(key.scale);
        }
    }

    void multiply() {
        const Microkernel microkernel = microkernels().back();
        std::fill_n(scores_.begin(), problem_.heads * kStripWidth, 0.0F);
        for (int block = 0; block < blocks(); ++block) {
            microkernel({.a = query_[block].data(),
                         .a_scales = ones_.data(),
                         .b = keys_.data() + std::ptrdiff_t{block} * kScaleBlock * kStripWidth,
                         .b_scales = ones_.data(),
                         .accumulator = scores_.data(),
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

double cost_of(const IndexerProblem& problem, int queries) {
    double keys = 0;
    for (int query = 0; query < queries; ++query) {
        keys += window_of_query(problem, query).length;
    }
    return keys * problem.head_size * (problem.heads + kDecodeCost);
}

}  // namespace

Span window_of_query(const IndexerProblem& problem, int query) {
    const int tokens = problem.windows.tokens;
    return window_of(problem.windows, query / tokens, query % tokens, HostLoad{});
}

int page_number(const Pages& pages, int request, int index) {
    return *static_cast<const int*>(shifted(pages.table, 0, request, index).data);
}

int metadata_word(const SparseKeys& sparse, int query, int place) {
    return *static_cast<const int*>(shifted(sparse.metadata, 0, query, place).data);
}

Key find_key(const IndexerProblem& problem, int query, int key) {
    const int block_size = problem.sparse.block_size;
    const auto entry = [&] { return metadata_word(problem.sparse, query, kFirstEntryWord + key / block_size); };
    if (const auto* flat = std::get_if<FlatKeys>(&problem.keys)) {
        const int row = problem.is_sparse() ? key_of_entry(entry(), key % block_size, flat->count) : key;
        return {.values = shifted(flat->values, 0, row, 0).data, .scale = shifted(flat->scales, 0, 0, row).data};
    }
    const auto& pages = std::get<Pages>(problem.keys);
    const PageSlot place =
        problem.is_sparse()
            ? slot_of_entry(entry(), key % block_size, block_size, pages.size)
            : PageSlot{page_number(pages, query / problem.windows.tokens, key / pages.size), key % pages.size};
    const int page = clamp_page(place.page, pages.count);
    const std::int64_t slot = place.slot;
    const std::byte* values = static_cast<const std::byte*>(pages.data) + page * pages.stride;
    const std::byte* scales = values + std::int64_t{pages.size} * problem.head_bytes();
    return {.values = values + slot * problem.head_bytes(), .scale = scales + slot * sizeof(float)};
}

void compute_logits(const IndexerProblem& problem) {
    const int queries = problem.windows.requests * problem.windows.tokens;
    const std::int64_t panels = ceil_div<std::int64_t>(problem.columns, kPanelColumns);
    const int threads = threads_for(cost_of(problem, queries));
    // Allocated first, so that running out of memory leaves the output untouched.
    std::vector<Worker> workers(threads, Worker(problem));
    parallel_for(queries * panels, threads, [&](int worker, std::int64_t task) {
        workers[worker].compute_panel(static_cast<int>(task / panels), static_cast<int>(task % panels * kPanelColumns));
    });
}

void run_indexer(const IndexerProblem& problem) {
    compute_logits(problem);
    ++counters.cpu_calls;
}

void run(const SparseResolution& step) {
    for (int index = 0; index < step.words(); ++index) {
        step.metadata[index] = step.word(index, HostLoad{});
    }
}

}  // namespace gemmsmith::cpu
