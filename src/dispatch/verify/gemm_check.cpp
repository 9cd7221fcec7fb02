// GEMMSMITH_CHECK for GEMMs: the layout before the call, and sampled rows of the result after it.
#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>
#include <vector>

#include "backends/cpu/gemm.h"
#include "backends/cpu/matrix_io.h"
#include "backends/cpu/subproblems.h"
#include "dispatch/verify/checked_run.h"
#include "dispatch/verify/host_copy.h"
#include "dispatch/verify/host_prologue.h"
#include "dispatch/verify/sampling.h"
#include "kernels/common/prepacked.h"
#include "kernels/common/quantizing.h"
#include "kernels/generic/moe/params.h"

namespace gemmsmith::dispatch {
namespace {

// Each sampled subproblem costs a copy of its b.
constexpr int kSampledSubproblems = 4;
constexpr int kSampledRows = 8;

// A row passes if the norm of its errors is within the norm of its allowances. In a long row that would hide one wrong
// element, so no element may exceed its own allowance by more than this factor either.
constexpr double kElementSlack = 8;

// What the CPU says of one element of d.
struct Expected {
    float value = 0;
    double allowance = 0;     // for a different order and precision of the sums; not finite if nothing can be said
    double quantization = 0;  // a strict bound on the further error of an FP8 d
};

struct ExpectedRow {
    int group = 0;
    int row = 0;
    Matrix place;  // the row of d
    std::vector<Expected> elements;
};

// How to read a, which a fusion may have moved or never stored.
struct AccessToA {
    Reader reader;
    const std::int32_t* row_sources = nullptr;  // as in Groups
    bool has_ties = false;                      // a is that of a HostPrologue with a gate
};

// Some rows of a plain GEMM, as a problem of their own on the host. Gating is left to apply_gate().
class Sample {
public:
    Sample(const GemmProblem& plain, const cpu::Subproblem& subproblem, std::span<const int> rows, const Reader& reader,
           const AccessToA& access)
        : problem_(plain) {
        problem_.m = std::ssize(rows);
        Epilogue& epilogue = problem_.epilogue;
        epilogue.gaps = {};
        epilogue.c = keep(HostMatrix::copy_rows(epilogue.c, rows, plain.n, reader));
        epilogue.bias = keep(HostMatrix::copy(epilogue.bias, 1, plain.n, reader));
        if (plain.k == 0) {
            return;
        }
        Operand& a = problem_.a;
        Operand& b = problem_.b;
        const auto n = static_cast<int>(plain.n);
        const auto k = static_cast<int>(plain.k);
        std::vector<int> scale_rows(rows.size());
        std::ranges::transform(rows, scale_rows.begin(), [&](int row) { return a.format.scale_row(row); });
        a.scales = keep(HostMatrix::copy_rows(a.scales, scale_rows, scale_columns(a, k), access.reader));
        a.format.block_rows = 1;
        b.scales = keep(b.format.is_prepacked()
                            ? HostMatrix::copy(b.scales, n / prepacked::kSlabRows, prepacked::scale_bytes(k), reader)
                            : HostMatrix::copy(b.scales, b.format.scale_row(n - 1) + 1, scale_columns(b, k), reader));
        if (a.format.is_fp4()) {
            copy_as_e4m3(a, rows, cpu::first_column(a, subproblem), reader);
        } else {
            std::vector<int> value_rows(rows.begin(), rows.end());
            for (int& row : value_rows) {
                if (access.row_sources != nullptr) {
                    reader.read(&row, access.row_sources + row, sizeof(row));
                }
            }
            a.values = keep(HostMatrix::copy_rows(a.values, value_rows, k, access.reader, plain.groups.count));
        }
        if (b.format.is_fp4()) {
            copy_as_e4m3(b, sample_indices(0, n, n), cpu::first_column(b, subproblem), reader);
        } else {
            b.values = keep(HostMatrix::copy(b.values, n, k, reader, plain.groups.count));
        }
    }

    HostMatrix compute(DType output) {
        HostMatrix d(output, problem_.m, problem_.n);
        problem_.d = d.view();
        cpu::compute_ungated(problem_);
        return d;
    }

    // From here on, compute() gives the activation's argument.
    void drop_activation() {
        problem_.epilogue.activation = Activation::kNone;
        problem_.epilogue.c = {};
    }

    // From here on, compute() adds up the magnitudes of each element's terms.
    void drop_signs() {
        std::ranges::for_each(copies_, &HostMatrix::drop_signs);
        problem_.epilogue.alpha = std::abs(problem_.epilogue.alpha);
        problem_.epilogue.beta = std::abs(problem_.epilogue.beta);
    }

private:
    Matrix keep(HostMatrix copy) { return copies_.emplace_back(std::move(copy)).view(); }

    // A sampled row of FP4, or a group along K, may share its bytes with a neighbour. E4M3 holds every value of FP4.
    void copy_as_e4m3(Operand& operand, std::span<const int> rows, int first_column, const Reader& reader) {
        const auto k = static_cast<int>(problem_.k);
        const int last_row = rows.back() / (operand.pairs_rows ? 2 : 1);
        const int last_column = (first_column + k - 1) / (operand.pairs_rows ? 1 : 2);
        HostMatrix pairs = HostMatrix::copy(operand.values, last_row + 1, last_column + 1, reader);
        operand.values = pairs.view();
        const Matrix expanded = keep(HostMatrix(DType::kE4M3, std::ssize(rows), k));
        auto* codes = static_cast<u8*>(expanded.data);
        std::vector<float> values(k);
        for (const int row : rows) {
            cpu::load_values(operand, {row, first_column, 1, k}, values.data(), 0, 1);
            codes = std::ranges::transform(values, codes, round_to_e4m3).out;
        }
        operand = {expanded, operand.scales, operand.format.with_element(DType::kE4M3)};
    }

    GemmProblem problem_;
    std::vector<HostMatrix> copies_;
};

// A sum near the end of FP16's range may round to its largest value or to infinity.
double comparable(float value, DType output) {
    return output == DType::kFP16 ? std::clamp(value, -65536.0F, 65536.0F) : value;
}

// How far a right sum may be from the CPU's `value`. `term_size` is the sum of its terms' magnitudes.
double accumulation_error(const GemmProblem& plain, double value, double term_size) {
    // Tensor cores truncate as they add. With FP8 they keep about 14 bits, over one K block. With 16-bit inputs they
    // keep 24, over all of K.
    const auto k = static_cast<double>(plain.k * plain.groups.count);
    const double relative = bytes_of(plain.a.values.dtype) == 1 ? 0x1p-7 : std::max(0x1p-13, k * 0x1p-25);
    // Truncation builds up where the terms have one sign, and the value is then large too. Otherwise it mostly cancels.
    return relative * (std::abs(value) + term_size / 8);
}

// How far the activation's result may move if its argument `x` is off by `error`. This also covers the GPU's
// approximate exponential and reciprocal, whose error is far less than any sum's.
double activation_error(Activation activation, double x, double error) {
    constexpr double kSteepest = 1.13;       // of GELU; SiLU and ReLU are less steep
    if (activation == Activation::kRelu2) {  // its mean slope over the largest error that an element is allowed
        return (2 * std::max(x, 0.0) + kElementSlack * error) * error;
    }
    return activation == Activation::kNone ? error : kSteepest * error;
}

// One unit in the last place of a value of this type.
double rounding_error(double value, DType type) {
    if (type == DType::kFP16) {
        return 0x1p-10 * std::abs(value) + 0x1p-24;
    }
    return (type == DType::kBF16 ? 0x1p-7 : 0x1p-23) * std::abs(value) + std::numeric_limits<float>::min();
}

float gate_value(const GateFunction& function, double gate, double up) {
    float value = 0;
    with_gate_function(function,
                       [&](const auto& apply) { value = apply(static_cast<float>(gate), static_cast<float>(up)); });
    return value;
}

// How far the function's value may move if gate and up are off by their allowances. The slope can be far greater a
// little further out, as beside a clamp, so this also takes the mean slope over the most that an element is allowed.
double gate_error(const GateFunction& function, const Expected& gate, const Expected& up) {
    const double value = gate_value(function, gate.value, up.value);
    double error = 0;
    for (const double reach : {1.0, kElementSlack}) {
        for (const double gate_step : {-gate.allowance, gate.allowance}) {
            for (const double up_step : {-up.allowance, up.allowance}) {
                const double moved = gate_value(function, gate.value + reach * gate_step, up.value + reach * up_step);
                error = std::isnan(moved - value) ? HUGE_VAL : std::max(error, std::abs(moved - value) / reach);
            }
        }
    }
    return error;
}

// Turns a row of gate and up into a row of d. Its values are not quantised: a right kernel may round them either way.
std::vector<Expected> apply_gate(std::span<const Expected> gate_and_up, const Swiglu& swiglu, float weight) {
    const auto columns = static_cast<int>(gate_and_up.size()) / swiglu.function.inputs();
    const GatingStep step{.h = {.columns = columns}, .interleaved_run = swiglu.interleaved ? kInterleavedRun : 0};
    std::vector<Expected> row;
    for (int column = 0; column < columns; ++column) {
        const Expected& gate = gate_and_up[step.gate_column(column)];
        const Expected up =
            swiglu.function.has_up() ? gate_and_up[step.gate_column(column) + step.up_offset()] : Expected{};
        const float value = gate_value(swiglu.function, gate.value, up.value) * weight;
        // The GPU's approximate functions are off by less than BF16's rounding.
        row.push_back(
            {value, gate_error(swiglu.function, gate, up) * std::abs(weight) + rounding_error(value, DType::kBF16)});
    }
    // E4M3 rounds to within 2^-4 of a normal value, and to within 2^-10 of the block's scale below that.
    for (int first = 0; first < columns; first += kScaleBlock) {
        const std::span block = std::span(row).subspan(first, std::min(kScaleBlock, columns - first));
        double largest = 0;
        for (const Expected& element : block) {
            const double most = std::abs(element.value) + element.allowance;
            largest = std::isnan(most) ? most : std::max(largest, most);
        }
        const double scale = block_scale(static_cast<float>(largest), swiglu.ue8m0);
        for (Expected& element : block) {
            element.quantization = std::max(0x1p-10 * scale, 0x1p-4 * (std::abs(element.value) + element.allowance));
        }
    }
    return row;
}

// How far each result may move if every tie in a is rounded the other way.
HostMatrix error_of_ties(GemmProblem plain, const cpu::Subproblem& subproblem, std::span<const int> rows,
                         const Reader& reader, const AccessToA& access) {
    if (!access.has_ties) {
        return {DType::kFP32, std::ssize(rows), plain.n};
    }
    plain.a.values = shifted(plain.a.values, 1, 0, 0);
    plain.epilogue = {};
    Sample sample(plain, subproblem, rows, reader, access);
    sample.drop_signs();
    return sample.compute(DType::kFP32);
}

void add_expected_rows(std::vector<ExpectedRow>& expected, const GemmProblem& problem,
                       const cpu::Subproblem& subproblem, const Reader& reader, const AccessToA& access) {
    const GemmProblem plain = cpu::plain_problem(problem, subproblem);
    const DType output = plain.epilogue.config(plain.d.dtype).d;
    const std::vector<int> rows = sample_indices(subproblem.rows.first, subproblem.rows.length, kSampledRows);
    Sample sample(plain, subproblem, rows, reader, access);
    HostMatrix results = sample.compute(output);
    const Activation activation = plain.epilogue.activation;
    HostMatrix arguments = results;
    if (activation != Activation::kNone) {
        sample.drop_activation();
        arguments = sample.compute(DType::kFP32);
    }
    sample.drop_signs();
    HostMatrix magnitudes = sample.compute(DType::kFP32);
    HostMatrix ties = error_of_ties(plain, subproblem, rows, reader, access);
    for (int index = 0; index < std::ssize(rows); ++index) {
        const std::vector<float> tie_errors = ties.row(index, plain.n);
        const std::vector<float> values = results.row(index, plain.n);
        const std::vector<float> sums = arguments.row(index, plain.n);
        const std::vector<float> term_sizes = magnitudes.row(index, plain.n);
        std::vector<Expected> elements;
        for (int column = 0; column < plain.n; ++column) {
            const double sum = comparable(sums[column], arguments.view().dtype);
            const double error = activation_error(activation, sum, accumulation_error(plain, sum, term_sizes[column]));
            elements.push_back({values[column], error + tie_errors[column] +
                                                    rounding_error(comparable(values[column], output), output)});
        }
        if (const auto& swiglu = plain.epilogue.swiglu) {
            float weight = 1;
            if (swiglu->row_weights != nullptr) {
                reader.read(&weight, swiglu->row_weights + rows[index], sizeof(weight));
            }
            elements = apply_gate(elements, *swiglu, weight);
        }
        expected.push_back({subproblem.group, rows[index], shifted(plain.d, 0, rows[index], 0), std::move(elements)});
    }
}

// A few rows of a few groups, and a few rows of padding. Only the problem's layout must be in host memory.
std::vector<ExpectedRow> expected_rows(const GemmProblem& problem, const Reader& reader, const AccessToA& access) {
    // Sampled apart, so that padding and empty groups never crowd out the groups that have something to compute.
    std::vector<cpu::Subproblem> computed;
    std::vector<cpu::Subproblem> empty;
    for (const cpu::Subproblem& subproblem : cpu::subproblems_of(problem)) {
        (subproblem.k.length > 0 ? computed : empty).push_back(subproblem);
    }
    std::vector<ExpectedRow> expected;
    for (const std::vector<cpu::Subproblem>* subproblems : {&computed, &empty}) {
        for (const int index : sample_indices(0, std::ssize(*subproblems), kSampledSubproblems)) {
            add_expected_rows(expected, problem, (*subproblems)[index], reader, access);
        }
    }
    return expected;
}

// A few rows of a GEMM with slots, whose a is on the host. Each slot is a GEMM with one row and a BF16 result.
std::vector<ExpectedRow> expected_slot_rows(const GemmProblem& problem, std::span<const int> experts,
                                            const Reader& reader, const AccessToA& access) {
    const bool sums = problem.groups.kind == Grouping::kSummedSlots;
    const int top_k = problem.groups.slots->top_k;
    const int slots_of_row = sums ? top_k : 1;
    std::vector<ExpectedRow> expected;
    for (const int row : sample_indices(0, problem.m, sums ? 2 : kSampledSubproblems)) {
        std::vector<ExpectedRow> terms;
        for (int slot = row * slots_of_row; slot < (row + 1) * slots_of_row; ++slot) {
            const int source_row = sums ? slot : slot / top_k;
            GemmProblem one{
                .call = problem.call, .m = 1, .n = problem.n, .k = problem.k, .a = problem.a, .b = problem.b};
            one.a.values = shifted(one.a.values, 0, source_row, 0);
            one.a.scales = shifted(one.a.scales, 0, source_row, 0);
            one.d.dtype = DType::kBF16;
            if (experts[slot] >= 0) {
                add_expected_rows(terms, one,
                                  {.group = experts[slot], .rows = {0, 1}, .k = {0, static_cast<int>(one.k)}}, reader,
                                  access);
            }
        }
        if (!sums && terms.empty()) {
            continue;
        }
        std::vector<Expected> elements(problem.n);
        for (int column = 0; column < problem.n; ++column) {
            Expected& sum = elements[column];
            for (const ExpectedRow& term : terms) {
                sum.value += term.elements[column].value;
                sum.allowance += term.elements[column].allowance;
            }
            sum.allowance += sums ? rounding_error(sum.value, problem.d.dtype) : 0;
        }
        expected.push_back({sums ? 0 : experts[row], row, shifted(problem.d, 0, row, 0), std::move(elements)});
    }
    return expected;
}

std::vector<ExpectedRow> expected_rows(GemmProblem problem, const Reader& reader) {
    if (!problem.prologue) {
        return expected_rows(problem, reader, {reader, problem.groups.row_sources.value_or(nullptr)});
    }
    HostPrologue prologue(problem, *problem.prologue, reader);
    problem.a = prologue.a();
    const AccessToA on_host{.reader = Reader(problem.call, Device{}, nullptr),
                            .has_ties = problem.prologue->gate.has_value()};
    return has_slots(problem.groups.kind) ? expected_slot_rows(problem, prologue.experts(), reader, on_host)
                                          : expected_rows(problem, reader, on_host);
}

// The row of d as it is now, without the gaps between its columns, and dequantised if it has scales.
std::vector<float> read_row(const Epilogue& epilogue, const ExpectedRow& expected, const Reader& reader) {
    const auto columns = static_cast<int>(expected.elements.size());
    const auto read = [&](const Matrix& row, int width) {
        return HostMatrix::copy(row, 1, width, reader).row(0, width);
    };
    std::vector<float> values = read(expected.place, epilogue.gaps.place(columns - 1) + 1);
    std::vector<float> scales(ceil_div(columns, kScaleBlock), 1);
    if (epilogue.swiglu) {
        scales = read(shifted(epilogue.swiglu->d_scales, 0, expected.row, 0), static_cast<int>(scales.size()));
    }
    for (int column = 0; column < columns; ++column) {
        values[column] = values[epilogue.gaps.place(column)] * scales[column / kScaleBlock];
    }
    return values;
}

// If the row is wrong, the error names its worst element.
void require_row_matches(const GemmProblem& problem, const ExpectedRow& expected, const Reader& reader) {
    const std::vector<float> found = read_row(problem.epilogue, expected, reader);
    double squared_errors = 0;
    double squared_allowances = 0;
    double worst_excess = 0;
    int worst = 0;
    for (int column = 0; column < std::ssize(expected.elements); ++column) {
        const auto& [value, allowance, quantization] = expected.elements[column];
        if (!std::isfinite(allowance + quantization)) {  // a term is not finite, or an overflow depends on the order
            continue;
        }
        const double distance =
            std::abs(comparable(found[column], problem.d.dtype) - comparable(value, problem.d.dtype));
        const double error = std::isnan(distance) ? HUGE_VAL : std::max(distance - quantization, 0.0);
        squared_errors += error * error;
        squared_allowances += allowance * allowance;
        if (error / allowance > worst_excess) {
            worst_excess = error / allowance;
            worst = column;
        }
    }
    if (squared_errors <= squared_allowances && worst_excess <= kElementSlack) {
        return;
    }
    std::string place = concat("d at row ", expected.row, ", column ", problem.epilogue.gaps.place(worst));
    if (const Grouping kind = problem.groups.kind;
        kind != Grouping::kNone && kind != Grouping::kSummed && kind != Grouping::kSummedSlots) {
        place += expected.group == cpu::Subproblem::kPadding ? " (padding)" : concat(" of group ", expected.group);
    }
    report_mismatch(problem.call, place, found[worst], expected.elements[worst].value);
}

}  // namespace

void run_checked(const GemmProblem& problem, const CallContext& context, std::span<const std::int64_t> ks_cpu,
                 CheckLevel level, const Runner<GemmProblem>& run) {
    const Reader reader(problem.call, problem.device, context.stream);
    if (!reader.can_read()) {
        run(problem, context);
        return;
    }

    GemmProblem readable = problem;
    std::vector<std::int32_t> layout;
    if (groups_rows(problem.groups.kind) || groups_k(problem.groups.kind)) {
        layout.resize(problem.groups.kind == Grouping::kRowIndices ? problem.m : problem.groups.count);
        reader.read(layout.data(), problem.groups.layout, layout.size() * sizeof(std::int32_t));
        readable.groups.layout = layout.data();
        require_valid_layout(readable, ks_cpu);
    }

    // These come first, since the GEMM may overwrite c.
    const std::vector<ExpectedRow> rows =
        level == CheckLevel::kResults ? expected_rows(readable, reader) : std::vector<ExpectedRow>{};
    run(problem, context);
    for (const ExpectedRow& row : rows) {
        require_row_matches(problem, row, reader);
    }
}

}  // namespace gemmsmith::dispatch
