#include "dispatch/verify/result_check.h"

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <limits>

#include "backends/cpu/gemm.h"
#include "backends/cpu/subproblems.h"
#include "core/error.h"
#include "kernels/common/ue8m0.h"

namespace gemmsmith::ops {
namespace {

// Each sampled group costs a copy of its b.
constexpr std::int64_t kSampledSubproblems = 4;
constexpr std::int64_t kSampledRows = 8;

// The norm of a long row would hide one wrong element, so none may exceed its own allowance by this factor.
constexpr double kElementSlack = 8;

// Up to `most` indices below `count`, evenly spread from the first to the last.
std::vector<std::int64_t> spread(std::int64_t count, std::int64_t most) {
    std::vector<std::int64_t> indices(std::min(count, most));
    for (std::int64_t index = 1; index < std::ssize(indices); ++index) {
        indices[index] = index * (count - 1) / (std::ssize(indices) - 1);
    }
    return indices;
}

// The elements that a row has in memory.
std::int64_t stored_values(const Operand& operand, std::int64_t k) {
    return operand.values.dtype == DType::kE2M1 ? k / 2 : k;
}

std::int64_t stored_scales(const Operand& operand, std::int64_t k) {
    return ceil_div(k, operand.k_per_scale * (operand.scales.dtype == DType::kInt32 ? kScalesPerWord : 1));
}

// Some rows of a plain problem, as a problem of their own on the host.
class Sample {
public:
    Sample(const GemmProblem& plain, std::span<const std::int64_t> rows, const Reader& reader)
        : plain_(plain),
          rows_(std::ssize(rows)),
          a_(HostMatrix::copy_rows(plain.a.values, rows, stored_values(plain.a, plain.k), reader, plain.groups.count)),
          a_scales_(HostMatrix::copy_rows(plain.a.scales, rows, stored_scales(plain.a, plain.k), reader)),
          b_(HostMatrix::copy(plain.b.values, plain.n, stored_values(plain.b, plain.k), reader, plain.groups.count)),
          b_scales_(HostMatrix::copy(plain.b.scales, ceil_div(plain.n, plain.b.rows_per_scale),
                                     stored_scales(plain.b, plain.k), reader)),
          c_(HostMatrix::copy_rows(plain.c, rows, plain.n, reader)),
          bias_(HostMatrix::copy(plain.bias, 1, plain.n, reader)) {}

    HostMatrix compute(DType output) {
        HostMatrix d(output, rows_, plain_.n);
        cpu::compute({.m = rows_,
                      .n = plain_.n,
                      .k = plain_.k,
                      .a = {a_.view(), a_scales_.view(), 1, plain_.a.k_per_scale},
                      .b = {.values = b_.view(),
                            .scales = b_scales_.view(),
                            .rows_per_scale = plain_.b.rows_per_scale,
                            .k_per_scale = plain_.b.k_per_scale,
                            .shuffled_scales = plain_.b.shuffled_scales},
                      .d = d.view(),
                      .c = c_.view(),
                      .bias = bias_.view(),
                      .alpha = plain_.alpha,
                      .beta = plain_.beta,
                      .groups = plain_.groups});
        return d;
    }

    void drop_signs() {
        for (HostMatrix* matrix : {&a_, &a_scales_, &b_, &b_scales_, &c_, &bias_}) {
            matrix->drop_signs();
        }
        plain_.alpha = std::abs(plain_.alpha);
        plain_.beta = std::abs(plain_.beta);
    }

private:
    GemmProblem plain_;
    std::int64_t rows_;
    HostMatrix a_;
    HostMatrix a_scales_;
    HostMatrix b_;
    HostMatrix b_scales_;
    HostMatrix c_;
    HostMatrix bias_;
};

void add_expected_rows(std::vector<ExpectedRow>& expected, const GemmProblem& problem,
                       const cpu::Subproblem& subproblem, const Reader& reader) {
    const GemmProblem plain = cpu::plain_problem(problem, subproblem);
    const std::vector<std::int64_t> rows = spread(plain.m, kSampledRows);
    Sample sample(plain, rows, reader);
    HostMatrix values = sample.compute(plain.d.dtype);
    sample.drop_signs();
    HostMatrix term_sizes = sample.compute(DType::kFP32);
    for (std::int64_t index = 0; index < std::ssize(rows); ++index) {
        expected.push_back({.place = cpu::shifted(plain.d, 0, rows[index], 0),
                            .group = subproblem.group,
                            .row = subproblem.rows.first + rows[index],
                            .k = plain.k * plain.groups.count,
                            .values = values.row(index, plain.n),
                            .term_sizes = term_sizes.row(index, plain.n)});
    }
}

// How far a right element may be from the CPU's.
class Tolerance {
public:
    Tolerance(DType input, DType output, std::int64_t k) {
        // Tensor cores truncate as they add. With FP8 they keep about 14 bits, over one block of scales. With 16-bit
        // inputs they keep 24, over all of K.
        accumulation_ = bytes_of(input) == 1 ? 0x1p-7 : std::max(0x1p-13, static_cast<double>(k) * 0x1p-25);
        if (output == DType::kBF16) {
            last_place_ = 0x1p-7;
        } else if (output == DType::kFP16) {
            last_place_ = 0x1p-10;
            smallest_ = 0x1p-24;
        }
    }

    // Truncation adds up where the terms have one sign, and the value is then large too. Elsewhere it mostly cancels.
    [[nodiscard]] double allowance(double value, double term_size) const {
        return (accumulation_ + last_place_) * std::abs(value) + accumulation_ / 8 * term_size + smallest_;
    }

private:
    double accumulation_;
    double last_place_ = 0x1p-23;
    double smallest_ = std::numeric_limits<float>::min();
};

// A sum near the end of FP16's range may round to its largest value or to infinity.
double comparable(float value, DType output) {
    return output == DType::kFP16 ? std::clamp(value, -65536.0F, 65536.0F) : value;
}

// The product's columns of one row of d, without the gaps between them.
std::vector<float> read_row(const GemmProblem& problem, const Matrix& place, const Reader& reader) {
    const std::int64_t width = problem.gaps.place(static_cast<int>(problem.n - 1)) + 1;
    std::vector<float> values = HostMatrix::copy(place, 1, width, reader).row(0, width);
    for (int column = 0; column < problem.n; ++column) {
        values[column] = values[problem.gaps.place(column)];
    }
    values.resize(problem.n);
    return values;
}

[[noreturn]] void report(const GemmProblem& problem, const ExpectedRow& expected, std::size_t column, float found) {
    const Grouping kind = problem.groups.kind;
    std::string place = concat("row ", expected.row, ", column ", problem.gaps.place(static_cast<int>(column)));
    if (kind != Grouping::kNone && kind != Grouping::kSummed) {
        place += expected.group == cpu::Subproblem::kPadding ? " (padding)" : concat(" of group ", expected.group);
    }
    fail(ErrorKind::kInternal, problem.call, ": GEMMSMITH_CHECK=2 found ", std::setprecision(9), found, " in d at ",
         place, ", but the CPU computes ", expected.values[column],
         ". Unless other work writes these tensors during the call, this is a fault in gemmsmith: report it with the "
         "output of GEMMSMITH_LOG=1.");
}

}  // namespace

std::vector<ExpectedRow> expected_rows(const GemmProblem& problem, const Reader& reader) {
    // Sampled apart, so that padding and empty groups never crowd out the products.
    std::vector<cpu::Subproblem> products;
    std::vector<cpu::Subproblem> others;
    for (const cpu::Subproblem& subproblem : cpu::subproblems_of(problem)) {
        (subproblem.k.length > 0 ? products : others).push_back(subproblem);
    }
    std::vector<ExpectedRow> expected;
    for (const std::vector<cpu::Subproblem>* subproblems : {&products, &others}) {
        for (const std::int64_t index : spread(std::ssize(*subproblems), kSampledSubproblems)) {
            add_expected_rows(expected, problem, (*subproblems)[index], reader);
        }
    }
    return expected;
}

void require_row_matches(const GemmProblem& problem, const ExpectedRow& expected, const Reader& reader) {
    const DType output = problem.d.dtype;
    const Tolerance tolerance(problem.a.values.dtype, output, expected.k);
    const std::vector<float> found = read_row(problem, expected.place, reader);
    double squared_errors = 0;
    double squared_allowances = 0;
    double worst_excess = 0;
    std::size_t worst_column = 0;
    for (std::size_t column = 0; column < found.size(); ++column) {
        const double value = comparable(expected.values[column], output);
        const double allowance = tolerance.allowance(value, expected.term_sizes[column]);
        if (!std::isfinite(allowance)) {  // a term is NaN or infinite, or the order of the terms decides on an overflow
            continue;
        }
        const double error = std::abs(comparable(found[column], output) - value);
        if (std::isnan(error)) {
            report(problem, expected, column, found[column]);
        }
        squared_errors += error * error;
        squared_allowances += allowance * allowance;
        if (error / allowance > worst_excess) {
            worst_excess = error / allowance;
            worst_column = column;
        }
    }
    if (squared_errors > squared_allowances || worst_excess > kElementSlack) {
        report(problem, expected, worst_column, found[worst_column]);
    }
}

}  // namespace gemmsmith::ops
