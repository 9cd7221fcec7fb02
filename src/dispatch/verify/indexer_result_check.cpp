#include "dispatch/verify/indexer_result_check.h"

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <limits>
#include <vector>

#include "backends/cpu/indexer.h"
#include "backends/cpu/subproblems.h"
#include "core/error.h"

namespace gemmsmith::ops {
namespace {

// Each sampled key costs two copies from the device.
constexpr int kSampledQueries = 8;
constexpr int kSampledKeys = 16;

// The index of sample number `sample`, where `samples` are spread from the first of `count` to the last.
int spread(int sample, int samples, int count) {
    return static_cast<int>(std::int64_t{sample} * (count - 1) / std::max(samples - 1, 1));
}

// One query and some keys of its window, as a problem of their own on the host.
class Sample {
public:
    Sample(const IndexerProblem& problem, int query, const std::vector<int>& keys, const Reader& reader)
        : heads_(problem.heads),
          head_size_(problem.head_size),
          count_(static_cast<int>(keys.size())),
          query_(HostMatrix::copy(cpu::shifted(problem.queries, query, 0, 0), heads_, problem.head_bytes(), reader)),
          query_scales_(HostMatrix::copy(cpu::shifted(problem.query_scales, 0, query, 0), 1, heads_, reader)),
          weights_(HostMatrix::copy(cpu::shifted(problem.weights, 0, query, 0), 1, heads_, reader)),
          keys_(problem.queries.dtype, count_, problem.head_bytes()),
          scales_(problem.is_fp4() ? DType::kInt32 : DType::kFP32, 1, count_) {
        for (int index = 0; index < count_; ++index) {
            const cpu::Key key = cpu::find_key(problem, query, keys[index]);
            reader.read(cpu::shifted(keys_.view(), 0, index, 0).data, key.values, problem.head_bytes());
            reader.read(cpu::shifted(scales_.view(), 0, 0, index).data, key.scale, sizeof(float));
        }
    }

    std::vector<float> compute() {
        HostMatrix logits(DType::kFP32, 1, count_);
        cpu::compute_logits({.heads = heads_,
                             .head_size = head_size_,
                             .windows = {.ends = &count_, .keys = count_, .longest = count_},
                             .queries = query_.view(),
                             .query_scales = query_scales_.view(),
                             .weights = weights_.view(),
                             .keys = FlatKeys{.values = keys_.view(), .scales = scales_.view()},
                             .logits = logits.view(),
                             .columns = count_});
        return logits.row(0, count_);
    }

    // How far each right logit may be from the CPU's. It drops the sample's signs, so it comes last.
    std::vector<float> allowances() {
        // Tensor cores truncate as they add. That builds up where a head's terms have one sign, and its score is then
        // large too. This share also covers rounding to BF16.
        weights_.drop_signs();
        if (scales_.view().dtype == DType::kFP32) {
            scales_.drop_signs();
        }
        std::vector<float> result = compute();
        // Elsewhere it mostly cancels.
        query_.drop_signs();
        keys_.drop_signs();
        const std::vector<float> term_sizes = compute();
        for (int index = 0; index < count_; ++index) {
            result[index] = 0x1p-6F * result[index] + 0x1p-10F * term_sizes[index] + std::numeric_limits<float>::min();
        }
        return result;
    }

private:
    int heads_;
    int head_size_;
    int count_;
    HostMatrix query_;
    HostMatrix query_scales_;
    HostMatrix weights_;
    HostMatrix keys_;
    HostMatrix scales_;
};

[[noreturn]] void report(const IndexerProblem& problem, int query, int column, float found, float expected) {
    fail(ErrorKind::kInternal, problem.call, ": GEMMSMITH_CHECK=2 found ", std::setprecision(9), found,
         " in the logits at row ", query, ", column ", column, ", but the CPU computes ", expected,
         ". Unless other work writes these tensors during the call, this is a fault in gemmsmith: report it with the "
         "output of GEMMSMITH_LOG=1.");
}

void require_row_matches(const IndexerProblem& problem, int query, const Reader& reader) {
    const std::vector<float> found =
        HostMatrix::copy(cpu::shifted(problem.logits, 0, query, 0), 1, problem.columns, reader).row(0, problem.columns);
    const Span window = cpu::window_of_query(problem, query);
    const int first_column = problem.compressed ? 0 : window.first;
    for (int column = 0; problem.cleans && column < problem.columns; ++column) {
        const bool is_outside = column < first_column || column >= first_column + window.length;
        if (is_outside && found[column] != cpu::kCleanedLogit) {
            report(problem, query, column, found[column], cpu::kCleanedLogit);
        }
    }
    if (window.length == 0) {
        return;
    }

    const int samples = std::min(kSampledKeys, window.length);
    std::vector<int> keys(samples);
    for (int index = 0; index < samples; ++index) {
        keys[index] = window.first + spread(index, samples, window.length);
    }
    Sample sample(problem, query, keys, reader);
    const std::vector<float> expected = sample.compute();
    const std::vector<float> allowances = sample.allowances();
    for (int index = 0; index < samples; ++index) {
        const int column = first_column + (keys[index] - window.first);
        const bool is_close = std::abs(found[column] - expected[index]) <= allowances[index];
        if (!is_close && std::isfinite(allowances[index])) {  // else a term is NaN or infinite
            report(problem, query, column, found[column], expected[index]);
        }
    }
}

}  // namespace

void require_sampled_logits_match(const IndexerProblem& problem, const Reader& reader) {
    const int queries = problem.windows.requests * problem.windows.tokens;
    const int samples = std::min(kSampledQueries, queries);
    for (int index = 0; index < samples; ++index) {
        require_row_matches(problem, spread(index, samples, queries), reader);
    }
}

}  // namespace gemmsmith::ops
