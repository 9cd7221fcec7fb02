#include "dispatch/prepared_operands.h"

#include <algorithm>

#include "backends/cpu/scales.h"
#include "backends/generic/scales.h"
#include "launch/tuning.h"
#include "ops/args/gemm_parts.h"
#include "ops/args/overlap.h"

namespace gemmsmith::ops {
namespace {

constexpr int kWordsPerSector = 8;
constexpr int kWordBytes = sizeof(u32);
constexpr int kVectorBytes = 16;

// For a matrix of bytes.
bool has_lines_aligned_to(const Matrix& matrix, std::int64_t bytes) {
    const auto address = static_cast<std::int64_t>(reinterpret_cast<std::uintptr_t>(matrix.data) % bytes);
    return address == 0 && matrix.row_stride % bytes == 0 && matrix.group_stride % bytes == 0;
}

bool stays_fp4(const Operand& operand, bool is_b, const GemmProblem& problem) {
    const Matrix& values = operand.values;
    if (values.dtype != DType::kE2M1 || operand.pairs_rows || groups_k(problem.groups.kind)) {
        return false;
    }
    const bool broadcast = values.row_stride < problem.k / 2 || (values.group_stride == 0 && problem.groups.count > 1);
    return problem.device.kind == Device::Kind::kCpu ||
           (is_b && !broadcast && has_lines_aligned_to(values, kVectorBytes));
}

// A matrix whose group stride is 0 serves every group, and is converted once.
int distinct_groups(const Matrix& matrix, const GemmProblem& problem) {
    return matrix.group_stride == 0 ? 1 : static_cast<int>(problem.groups.count);
}

std::int64_t blocks_along_k(const Operand& operand, const GemmProblem& problem) {
    return groups_k(problem.groups.kind) ? problem.groups.scale_blocks : ceil_div(problem.k, operand.k_per_scale);
}

// A broadcast tensor may stand for more than a size can count. It is cut to a number that no allocator grants.
std::int64_t elements_of(std::int64_t in_matrix, int groups) {
    return std::min(in_matrix, kMaxSpanBytes / std::max(groups, 1)) * groups;
}

// It has no memory yet.
ScaleMatrix mn_major(int groups, std::int64_t rows, std::int64_t columns) {
    const std::int64_t pitch = round_up(rows, kWordsPerSector);
    return {.group_stride = groups == 1 ? 0 : pitch * columns,
            .row_stride = 1,
            .column_stride = pitch,
            .columns = static_cast<int>(columns)};
}

std::int64_t bytes_in(const ScaleMatrix& target, int groups) {
    return elements_of(target.column_stride * target.columns, groups) * kWordBytes;
}

// Gives `target` its memory, and returns it as the scales of an operand.
Matrix place(ScaleMatrix& target, void* memory, DType dtype) {
    target.data = static_cast<u32*>(memory);
    return {.data = memory,
            .dtype = dtype,
            .row_stride = target.row_stride,
            .column_stride = target.column_stride,
            .group_stride = target.group_stride};
}

// Bytes that fill whole aligned words are packed scales already.
void view_as_words_if_aligned(Operand& operand, const GemmProblem& problem) {
    Matrix& scales = operand.scales;
    if (is_scale_byte(scales.dtype) && !groups_k(problem.groups.kind) && scales.column_stride == 1 &&
        blocks_along_k(operand, problem) % kScalesPerWord == 0 && has_lines_aligned_to(scales, kWordBytes)) {
        scales.dtype = DType::kInt32;
        scales.row_stride /= kWordBytes;
        scales.group_stride /= kWordBytes;
    }
}

ScaleCopy unpacking_of(const Operand& operand, std::int64_t extent, const GemmProblem& problem,
                       std::int64_t k_group_words) {
    const Matrix& scales = operand.scales;
    const std::int64_t blocks = blocks_along_k(operand, problem);
    const std::int64_t words = groups_k(problem.groups.kind) ? k_group_words : ceil_div(blocks, kScalesPerWord);
    const std::int64_t rows = ceil_div(extent, operand.rows_per_scale);
    const int groups = distinct_groups(scales, problem);
    return {.source = {.data = static_cast<u32*>(scales.data),
                       .group_stride = scales.group_stride,
                       .row_stride = scales.row_stride,
                       .column_stride = scales.column_stride,
                       .columns = static_cast<int>(words)},
            .target = mn_major(groups, rows, blocks),
            .groups = groups,
            .rows = static_cast<int>(rows)};
}

BlockGroups block_groups_of(const GemmProblem& problem) {
    const Groups& groups = problem.groups;
    if (!groups_k(groups.kind)) {
        return {};
    }
    return {.layout = groups.layout,
            .grouping = groups.kind,
            .count = static_cast<int>(groups.count),
            .alignment = static_cast<int>(groups.alignment),
            .k = static_cast<int>(problem.k),
            .block_size = problem.a.k_per_scale,
            .scale_alignment = static_cast<int>(groups.scale_alignment)};
}

}  // namespace

PreparedOperands::PreparedOperands(const GemmProblem& given, const CallContext& context, std::int64_t k_group_words)
    : problem_(given), context_(context) {
    Operand& a = problem_.a;
    Operand& b = problem_.b;
    if (a.values.dtype == DType::kE2M1 && !stays_fp4(a, false, given)) {
        expand_fp4(a, given.m);
    }
    if (b.values.dtype == DType::kE2M1 && !stays_fp4(b, true, given)) {
        expand_fp4(b, given.n);
    }
    const bool b_takes_words =
        b.values.dtype == DType::kE2M1 && b.rows_per_scale == 1 && b.k_per_scale == kMxScaleBlock;
    view_as_words_if_aligned(a, given);
    view_as_words_if_aligned(b, given);
    if (is_scale_byte(a.scales.dtype)) {
        convert_scale_bytes(a, given.m, false);
    }
    if (is_scale_byte(b.scales.dtype)) {
        convert_scale_bytes(b, given.n, b_takes_words);
    }
    unpack_scales(b_takes_words, k_group_words);
    // The promise is about the caller's memory, and scratch is written just before the product.
    problem_.constant_weights =
        given.constant_weights && b.values.data == given.b.values.data && b.scales.data == given.b.scales.data;
}

void PreparedOperands::expand_fp4(Operand& operand, std::int64_t extent) {
    const Matrix packed = operand.values;
    const bool along_rows = operand.pairs_rows;
    Fp4Expansion expansion{.source = {.data = static_cast<const unsigned char*>(packed.data),
                                      .group_stride = packed.group_stride,
                                      .line_stride = along_rows ? packed.column_stride : packed.row_stride,
                                      .groups = distinct_groups(packed, problem_),
                                      .lines = static_cast<int>(along_rows ? problem_.k : extent),
                                      .length = static_cast<int>((along_rows ? extent : problem_.k) / 2)}};
    const std::int64_t matrix_bytes = expansion.source.lines * expansion.pitch();
    expansion.target = reinterpret_cast<unsigned char*>(
        allocate(elements_of(matrix_bytes, expansion.source.groups), "FP4 values expanded to FP8"));
    if (problem_.device.kind == Device::Kind::kCpu) {
        cpu::expand(expansion);
    } else if (!engine::thread_tuning().lists) {
        engine::expand(problem_.call, expansion, problem_.device.ordinal, context_.stream);
    }
    operand.values = {.data = expansion.target,
                      .dtype = DType::kE4M3,
                      .row_stride = along_rows ? 1 : expansion.pitch(),
                      .column_stride = along_rows ? expansion.pitch() : 1,
                      .group_stride = expansion.source.groups == 1 ? 0 : matrix_bytes};
    operand.pairs_rows = false;
}

void PreparedOperands::convert_scale_bytes(Operand& operand, std::int64_t extent, bool packs) {
    const Matrix& bytes = operand.scales;
    const int groups = distinct_groups(bytes, problem_);
    const std::int64_t rows = ceil_div(extent, operand.rows_per_scale);
    const std::int64_t blocks = blocks_along_k(operand, problem_);
    ByteScaleCopy copy{.source = {.data = static_cast<const unsigned char*>(bytes.data),
                                  .group_stride = bytes.group_stride,
                                  .line_stride = bytes.row_stride,
                                  .step = bytes.column_stride,
                                  .groups = groups,
                                  .lines = static_cast<int>(rows),
                                  .length = static_cast<int>(blocks)},
                       .target = mn_major(groups, rows, packs ? ceil_div(blocks, kScalesPerWord) : blocks),
                       .packs = packs};
    std::byte* memory = allocate(bytes_in(copy.target, groups), "converted scales");
    operand.scales = place(copy.target, memory, packs ? DType::kInt32 : DType::kFP32);
    move_scales(copy);
}

void PreparedOperands::unpack_scales(bool keeps_b, std::int64_t k_group_words) {
    const bool unpacks_a = problem_.a.scales.dtype == DType::kInt32;
    const bool unpacks_b = problem_.b.scales.dtype == DType::kInt32 && !keeps_b;
    if (!unpacks_a && !unpacks_b) {
        return;
    }
    Unpacking unpacking{.a = unpacks_a ? unpacking_of(problem_.a, problem_.m, problem_, k_group_words) : ScaleCopy{},
                        .b = unpacks_b ? unpacking_of(problem_.b, problem_.n, problem_, k_group_words) : ScaleCopy{},
                        .groups = block_groups_of(problem_)};
    const std::int64_t a_bytes = bytes_in(unpacking.a.target, unpacking.a.groups);
    std::byte* memory = allocate(a_bytes + bytes_in(unpacking.b.target, unpacking.b.groups), "unpacked scales");
    if (unpacks_a) {
        problem_.a.scales = place(unpacking.a.target, memory, DType::kFP32);
    }
    if (unpacks_b) {
        problem_.b.scales = place(unpacking.b.target, memory + a_bytes, DType::kFP32);
    }
    move_scales(unpacking);
}

template <typename Job>
void PreparedOperands::move_scales(const Job& job) const {
    if (problem_.device.kind == Device::Kind::kCpu) {
        cpu::move_scales(job);
    } else if (!engine::thread_tuning().lists) {
        engine::move_scales(problem_.call, job, problem_.device.ordinal, context_.stream);
    }
}

std::byte* PreparedOperands::allocate(std::int64_t bytes, const char* contents) {
    return memory_.emplace_back(problem_.call, contents, bytes, problem_.device, context_).data();
}

}  // namespace gemmsmith::ops
