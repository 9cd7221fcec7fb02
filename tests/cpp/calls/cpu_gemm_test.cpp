#include <gtest/gtest.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <deque>
#include <numbers>
#include <random>
#include <utility>
#include <vector>

#include "backends/cpu/float_formats.h"
#include "backends/cpu/gemm.h"
#include "backends/cpu/microkernel.h"
#include "backends/cpu/threads.h"
#include "core/error.h"
#include "core/os/cores.h"
#include "dispatch/verify/checked_run.h"
#include "kernels/common/arithmetic.h"

namespace gemmsmith::cpu {
namespace {

using Bytes = std::vector<unsigned char>;
constexpr unsigned char kNanByte = 0xFF;  // all ones is NaN in every format

template <typename T>
T& at(const Matrix& matrix, std::int64_t row, std::int64_t column) {
    return static_cast<T*>(matrix.data)[row * matrix.row_stride + column * matrix.column_stride];
}

float get(const Matrix& matrix, std::int64_t row, std::int64_t column) {
    switch (matrix.dtype) {
        case DType::kE4M3:
            return from_e4m3(at<std::uint8_t>(matrix, row, column));
        case DType::kE5M2:
            return from_e5m2(at<std::uint8_t>(matrix, row, column));
        case DType::kBF16:
            return from_bf16(at<std::uint16_t>(matrix, row, column));
        case DType::kFP16:
            return from_fp16(at<std::uint16_t>(matrix, row, column));
        default:
            return at<float>(matrix, row, column);
    }
}

// Rounds to 16 bits, and truncates to 8. An E4M3 value must be below 448.
void put(const Matrix& matrix, std::int64_t row, std::int64_t column, float value) {
    if (matrix.dtype == DType::kE4M3) {
        const unsigned half = to_fp16(value / 256);  // the exponent biases differ by 8
        at<std::uint8_t>(matrix, row, column) = ((half >> 8) & 0x80U) | ((half >> 7) & 0x7FU);
    } else if (matrix.dtype == DType::kE5M2) {
        at<std::uint8_t>(matrix, row, column) = to_fp16(value) >> 8;
    } else if (matrix.dtype == DType::kFP32) {
        at<float>(matrix, row, column) = value;
    } else {
        at<std::uint16_t>(matrix, row, column) = matrix.dtype == DType::kBF16 ? to_bf16(value) : to_fp16(value);
    }
}

// The whole GEMM in float64, row-major.
std::vector<double> reference(const GemmProblem& problem) {
    const auto dequantise = [&](const Operand& operand, std::int64_t rows) {
        std::vector<double> values;
        for (std::int64_t row = 0; row < rows; ++row) {
            for (std::int64_t k = 0; k < problem.k; ++k) {
                const bool scaled = operand.scales.data != nullptr;
                const double scale = scaled ? get(operand.scales, row / operand.format.block_rows, k / kScaleBlock) : 1;
                values.push_back(get(operand.values, row, k) * scale);
            }
        }
        return values;
    };
    const std::vector<double> a = dequantise(problem.a, problem.m);
    const std::vector<double> b = dequantise(problem.b, problem.n);
    std::vector<double> d;
    for (std::int64_t row = 0; row < problem.m; ++row) {
        for (std::int64_t column = 0; column < problem.n; ++column) {
            double sum = 0;
            for (std::int64_t k = 0; k < problem.k; ++k) {
                sum += a[row * problem.k + k] * b[column * problem.k + k];
            }
            const double c = problem.epilogue.c.data != nullptr ? get(problem.epilogue.c, row, column) : 0;
            const double bias = problem.epilogue.bias.data != nullptr ? get(problem.epilogue.bias, 0, column) : 0;
            d.push_back(c + problem.epilogue.alpha * sum + bias);
        }
    }
    return d;
}

class CpuGemm : public testing::Test {
protected:
    enum class Fill { kNan, kIntegers, kPowersOfTwo, kReals };

    int between(int least, int most) { return std::uniform_int_distribution(least, most)(random); }

    template <typename T>
    T one_of(std::initializer_list<T> choices) {
        return choices.begin()[random() % choices.size()];
    }

    // Rows are padded, and all memory between and around the elements holds NaN.
    Matrix matrix(DType dtype, std::int64_t rows, std::int64_t columns, Fill fill, bool any_strides = false) {
        Matrix result{.dtype = dtype, .row_stride = columns + between(0, 3), .column_stride = 1};
        if (any_strides) {
            using Strides = std::pair<std::int64_t, std::int64_t>;
            std::tie(result.row_stride, result.column_stride) =
                one_of<Strides>({{result.row_stride, 1}, {1, rows + 2}, {2 * columns, 2}, {0, 1}, {1, 0}});
        }
        constexpr std::int64_t kGuardBytes = 64;
        const std::int64_t elements = rows * result.row_stride + columns * result.column_stride;
        result.data = &buffers.emplace_back(elements * bytes_of(dtype) + 2 * kGuardBytes, kNanByte)[kGuardBytes];
        for (std::int64_t index = 0; fill != Fill::kNan && index < rows * columns; ++index) {
            put(result, index / columns, index % columns, draw(fill));
        }
        return result;
    }

    float draw(Fill fill) {
        if (fill == Fill::kReals) {
            return std::uniform_real_distribution(-4.0F, 4.0F)(random);
        }
        return fill == Fill::kIntegers ? static_cast<float>(between(-4, 4)) : std::ldexp(1.0F, between(-1, 1));
    }

    // The output is the last of `buffers`.
    GemmProblem real_problem(std::int64_t m, std::int64_t n, std::int64_t k, DType output) {
        const auto operand = [&](std::int64_t rows, const OperandFormat& format) {
            return Operand{
                matrix(DType::kE4M3, rows, k, Fill::kReals),
                matrix(DType::kFP32, ceil_div(rows, format.block_rows), ceil_div(k, kScaleBlock), Fill::kReals),
                format};
        };
        return {.m = m,
                .n = n,
                .k = k,
                .a = operand(m, kFp8Rows),
                .b = operand(n, kFp8Blocks),
                .d = matrix(output, m, n, Fill::kNan)};
    }

    Operand integer_operand(std::int64_t rows, std::int64_t k) {
        const DType dtype = one_of({DType::kE4M3, DType::kE5M2, DType::kBF16, DType::kFP16});
        Operand operand{.values = matrix(dtype, rows, k, Fill::kIntegers, true), .format = {.element = dtype}};
        if (is_fp8(dtype)) {
            operand.format = one_of({kFp8Rows, kFp8Blocks}).with_element(dtype);
            operand.scales = matrix(DType::kFP32, ceil_div(rows, operand.format.block_rows), ceil_div(k, kScaleBlock),
                                    Fill::kPowersOfTwo, true);
        }
        return operand;
    }

    // The bytes of the last buffer after the GEMM, with none left from an earlier one.
    Bytes output_of(const GemmProblem& problem) {
        std::ranges::fill(buffers.back(), kNanByte);
        run_gemm(problem);
        return buffers.back();
    }

    std::mt19937 random{1};
    std::deque<Bytes> buffers;
};

TEST_F(CpuGemm, IsExactOnSmallIntegersAndWritesNothingElse) {
    for (int round = 0; round < 150; ++round) {
        buffers.clear();
        const std::int64_t m = one_of({1, between(2, 20), between(2, 20), between(250, 270)});
        const std::int64_t n = one_of({1, between(2, 70), between(120, 140), between(250, 300)});
        const std::int64_t k = one_of({0, between(1, 20), 128, between(129, 300)});
        const DType output = one_of({DType::kBF16, DType::kFP16, DType::kFP32});
        GemmProblem problem{.m = m, .n = n, .k = k, .epilogue = {.alpha = one_of({1.0F, -0.5F})}};
        if (k > 0) {
            problem.a = integer_operand(m, k);
            problem.b = integer_operand(n, k);
        }
        if (between(0, 1) == 1) {
            problem.epilogue.bias =
                matrix(one_of({DType::kBF16, DType::kFP16, DType::kFP32}), 1, n, Fill::kIntegers, true);
        }
        const bool in_place = between(0, 2) == 0;
        problem.d = matrix(output, m, n, in_place ? Fill::kIntegers : Fill::kNan);
        const Bytes& written = buffers.back();
        if (in_place) {
            problem.epilogue.c = problem.d;
        } else if (between(0, 1) == 1) {
            problem.epilogue.c = matrix(output, m, n, Fill::kIntegers);
        }
        const std::vector<double> expected = reference(problem);
        const Matrix rounded = matrix(output, 1, 1, Fill::kNan);

        run_gemm(problem);

        for (std::int64_t index = 0; index < m * n; ++index) {
            put(rounded, 0, 0, static_cast<float>(expected[index]));
            ASSERT_EQ(get(problem.d, index / n, index % n), get(rounded, 0, 0)) << "round " << round << " at " << index;
        }
        for (std::int64_t row = 0; row < m; ++row) {
            std::memset(static_cast<char*>(problem.d.data) + row * problem.d.row_stride * bytes_of(output), kNanByte,
                        n * bytes_of(output));
        }
        ASSERT_EQ(std::ranges::count(written, kNanByte), std::ssize(written)) << "round " << round;
    }
}

TEST_F(CpuGemm, IsCloseToFloat64OnRealValues) {
    for (const auto& [output, tolerance] :
         {std::pair{DType::kBF16, 4e-3}, {DType::kFP16, 5e-4}, {DType::kFP32, 1e-6}}) {
        const GemmProblem problem = real_problem(19, 150, 2112, output);
        const std::vector<double> expected = reference(problem);
        run_gemm(problem);
        double error = 0;
        double norm = 0;
        for (std::int64_t index = 0; index < std::ssize(expected); ++index) {
            error += std::pow(get(problem.d, index / problem.n, index % problem.n) - expected[index], 2);
            norm += std::pow(expected[index], 2);
        }
        EXPECT_LT(std::sqrt(error / norm), tolerance) << output;
    }
}

TEST_F(CpuGemm, AddsInTheDocumentedOrder) {
    const GemmProblem problem = real_problem(11, 140, 600, DType::kFP32);
    run_gemm(problem);
    for (std::int64_t index = 0; index < problem.m * problem.n; ++index) {
        const std::int64_t row = index / problem.n;
        const std::int64_t column = index % problem.n;
        float sum = 0;
        for (std::int64_t block = 0; block * kScaleBlock < problem.k; ++block) {
            float partial = 0;
            for (std::int64_t k = block * kScaleBlock; k < std::min(problem.k, (block + 1) * kScaleBlock); ++k) {
                partial += get(problem.a.values, row, k) * get(problem.b.values, column, k);
            }
            sum =
                std::fma(partial, get(problem.a.scales, row, block) * get(problem.b.scales, column / 128, block), sum);
        }
        ASSERT_EQ(get(problem.d, row, column), sum) << index;
    }
}

void run_checked(const GemmProblem& problem, const GemmProblem& computed) {
    dispatch::run_checked(problem, {}, {}, CheckLevel::kResults,
                          [&](const GemmProblem& /*problem*/, const CallContext& /*context*/) { run_gemm(computed); });
}

TEST_F(CpuGemm, ReadsAScaleForAWholeRowOrTensorAsIfItWereRepeated) {
    for (const int a_rows : {1, kWholeExtent}) {
        for (const int b_rows : {1, kScaleRows, kWholeExtent}) {
            GemmProblem spanning = real_problem(20, 300, 400, DType::kFP32);
            GemmProblem repeated = spanning;
            const auto set_scales = [&](Operand GemmProblem::*operand, int rows, int block_rows) {
                const OperandFormat format{
                    .scale = ScaleType::kFP32, .block_rows = block_rows, .block_k = kWholeExtent};
                Matrix scales = matrix(DType::kFP32, format.scale_row(rows - 1) + 1, 1, Fill::kReals);
                (spanning.*operand).scales = scales;
                (spanning.*operand).format = format;
                scales.column_stride = 0;
                scales.row_stride *= block_rows == kWholeExtent ? 0 : 1;
                (repeated.*operand).scales = scales;
                (repeated.*operand).format.block_rows = std::max(block_rows, 1);
            };
            set_scales(&GemmProblem::a, 20, a_rows);
            set_scales(&GemmProblem::b, 300, b_rows);
            repeated.d = spanning.d = matrix(DType::kFP32, 20, 300, Fill::kNan);
            EXPECT_TRUE(output_of(spanning) == output_of(repeated)) << a_rows << " " << b_rows;
            run_checked(spanning, repeated);
            repeated.epilogue.alpha = 1.1F;
            EXPECT_THROW(run_checked(spanning, repeated), Error);
        }
    }
}

constexpr std::array kActivations = {Activation::kGelu, Activation::kGeluTanh, Activation::kSilu, Activation::kRelu,
                                     Activation::kRelu2};

TEST_F(CpuGemm, ActivatesAfterTheBiasAndBeforeC) {
    GemmProblem problem = real_problem(5, 70, 64, DType::kFP32);
    problem.epilogue = {.alpha = 0.02F, .bias = matrix(DType::kBF16, 1, 70, Fill::kReals)};
    const std::vector<double> arguments = reference(problem);
    problem.epilogue.c = matrix(DType::kFP32, 5, 70, Fill::kReals);
    for (std::size_t kind = 0; kind < kActivations.size(); ++kind) {
        problem.epilogue.activation = kActivations[kind];
        run_gemm(problem);
        for (std::int64_t index = 0; index < std::ssize(arguments); ++index) {
            const double x = arguments[index];
            const double relu = std::max(x, 0.0);
            const std::array exact = {
                x / 2 * std::erfc(-x / std::numbers::sqrt2),
                x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x))),
                x / (1 + std::exp(-x)), relu, relu * relu};
            ASSERT_NEAR(get(problem.d, index / 70, index % 70),
                        exact[kind] + get(problem.epilogue.c, index / 70, index % 70), 1e-5 * (1 + exact[kind]))
                << kind << " at " << x;
        }
    }
}

// A c that cancels the activation's result leaves a small value with a large error.
TEST_F(CpuGemm, CheckModeAllowsAnActivationTheErrorOfItsArgumentAndNoMore) {
    for (const Activation activation : kActivations) {
        GemmProblem problem = real_problem(5, 70, 64, DType::kFP32);
        problem.epilogue.activation = activation;
        run_gemm(problem);
        problem.epilogue.c = std::exchange(problem.d, matrix(DType::kFP32, 5, 70, Fill::kNan));
        problem.epilogue.beta = -1;
        GemmProblem computed = problem;
        computed.epilogue.alpha = 1 - 0x1p-7F;
        run_checked(problem, computed);
        computed.epilogue.alpha = 0.9F;
        EXPECT_THROW(run_checked(problem, computed), Error);
        computed.epilogue.alpha = 1;
        computed.epilogue.activation = Activation::kNone;
        EXPECT_THROW(run_checked(problem, computed), Error);
    }
}

TEST_F(CpuGemm, PassesEveryFp8CodeThrough) {
    for (const DType dtype : {DType::kE4M3, DType::kE5M2}) {
        GemmProblem problem{.m = 256, .n = 1, .k = 1, .d = matrix(DType::kFP32, 256, 1, Fill::kNan)};
        problem.a.values = matrix(dtype, 256, 1, Fill::kNan);
        problem.b.values = matrix(dtype, 1, 1, Fill::kNan);
        put(problem.b.values, 0, 0, 1);
        for (int code = 0; code < 256; ++code) {
            at<std::uint8_t>(problem.a.values, code, 0) = code;
        }
        run_gemm(problem);
        for (int code = 0; code < 256; ++code) {
            const float given = get(problem.a.values, code, 0);
            const float result = get(problem.d, code, 0);
            EXPECT_TRUE(std::isnan(given) ? std::isnan(result) : result == given) << dtype << " " << code;
        }
    }
}

TEST_F(CpuGemm, KeepsNanInItsRowOrColumn) {
    const GemmProblem problem = real_problem(20, 70, 200, DType::kBF16);
    at<std::uint8_t>(problem.a.values, 3, 150) = kNanByte;
    at<float>(problem.a.scales, 17, 0) = NAN;
    at<std::uint8_t>(problem.b.values, 40, 100) = kNanByte;
    run_gemm(problem);
    for (int row = 0; row < problem.m; ++row) {
        for (int column = 0; column < problem.n; ++column) {
            ASSERT_EQ(std::isnan(get(problem.d, row, column)), row == 3 || row == 17 || column == 40);
        }
    }
}

TEST_F(CpuGemm, GivesTheSameBitsForAnyMAndThreadCount) {
    const GemmProblem problem = real_problem(300, 400, 400, DType::kFP32);
    const Bytes threaded = output_of(problem);

    cpu_set_t allowed;
    ASSERT_EQ(sched_getaffinity(0, sizeof(allowed), &allowed), 0);
    cpu_set_t one_core;
    CPU_ZERO(&one_core);
    CPU_SET(sched_getcpu(), &one_core);
    ASSERT_EQ(sched_setaffinity(0, sizeof(one_core), &one_core), 0);
    EXPECT_EQ(usable_cores(), 1);
    EXPECT_TRUE(output_of(problem) == threaded);
    ASSERT_EQ(sched_setaffinity(0, sizeof(allowed), &allowed), 0);

    for (const std::int64_t row : {0, 7, 149, 299}) {
        GemmProblem alone = problem;
        alone.m = 1;
        alone.a.values.data = &at<std::uint8_t>(problem.a.values, row, 0);
        alone.a.scales.data = &at<float>(problem.a.scales, row, 0);
        alone.d = matrix(DType::kFP32, 1, problem.n, Fill::kNan);
        run_gemm(alone);
        EXPECT_EQ(std::memcmp(alone.d.data, &at<float>(problem.d, row, 0), problem.n * sizeof(float)), 0) << row;
    }
}

TEST_F(CpuGemm, GivesTheSameBitsWithEveryInstructionSet) {
    constexpr int kRows = 13;
    const auto values = [&](int count) {
        std::vector<float> result(count);
        std::ranges::generate(result, [&] { return from_fp16(to_fp16(draw(Fill::kReals))); });
        return result;
    };
    const std::vector<float> a = values(kRows * kScaleBlock);
    const std::vector<float> b = values(kScaleBlock * kStripWidth);
    const std::vector<float> scales = values(kRows + kStripWidth);
    const std::vector<float> before = values(kRows * kStripWidth);
    const auto sums_by = [&](Microkernel add) {
        std::vector<float> sums = before;
        add({a.data(), scales.data(), b.data(), &scales[kRows], sums.data(), kRows, 101});
        return sums;
    };
    const std::vector<float> fastest = sums_by(microkernels().back());
    EXPECT_FALSE(fastest == before);
    for (const Microkernel add : microkernels()) {
        EXPECT_TRUE(sums_by(add) == fastest);
    }
}

TEST_F(CpuGemm, WorksInAForkedChild) {
    const GemmProblem problem = real_problem(200, 400, 400, DType::kBF16);
    const Bytes expected = output_of(problem);
    const pid_t child = fork();
    if (child == 0) {
        alarm(60);
        _exit(output_of(problem) == expected ? 0 : 1);
    }
    int status = -1;
    ASSERT_EQ(waitpid(child, &status, 0), child);
    EXPECT_EQ(status, 0);
}

TEST_F(CpuGemm, ReachesPastFourGibibytes) {
    constexpr std::int64_t kStride = (std::int64_t{1} << 32) + 64;
    constexpr std::int64_t kBytes = 2 * kStride + 4096;
    // Only the pages that are touched take memory.
    void* memory = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED) {
        GTEST_SKIP() << "8 GiB of address space are not available";
    }
    const Matrix a{.data = memory, .dtype = DType::kE4M3, .row_stride = kStride, .column_stride = 1};
    const Matrix d{.data = &at<char>(a, 0, 1024), .dtype = DType::kBF16, .row_stride = kStride, .column_stride = 1};
    put(a, 0, 0, 2);
    put(a, 1, 0, 3);
    run_gemm({.m = 2, .n = 2, .k = 1, .a = {.values = a}, .b = {.values = a}, .d = d});
    EXPECT_EQ(get(d, 0, 1), 6);
    EXPECT_EQ(get(d, 1, 1), 9);
    munmap(memory, kBytes);
}

TEST(ParallelFor, RunsEachTaskOnceWithMoreWorkersThanCores) {
    std::vector<std::vector<std::int64_t>> taken(9);
    parallel_for(1000, 9, [&](int worker, std::int64_t task) { taken[worker].push_back(task); });
    std::vector<int> runs(1000);
    for (const auto& tasks : taken) {
        for (const std::int64_t task : tasks) {
            ++runs.at(task);
        }
    }
    EXPECT_EQ(std::ranges::count(runs, 1), 1000);
}

}  // namespace
}  // namespace gemmsmith::cpu
