#include "backends/generic/conversions.h"

#include <algorithm>

#include "core/view_of.h"
#include "launch/planning.h"

namespace gemmsmith::generic {
namespace {

constexpr int kWordsPerSector = 8;
constexpr int kWordBytes = sizeof(u32);

// For a matrix of bytes.
bool has_rows_aligned_to(const Matrix& matrix, i64 bytes) {
    return reinterpret_cast<std::uintptr_t>(matrix.data) % bytes == 0 && matrix.row_stride % bytes == 0 &&
           matrix.group_stride % bytes == 0;
}

bool can_read_fp4_b(const GemmProblem& problem) {
    const Matrix& values = problem.b.values;
    const bool broadcast = values.row_stride < problem.k / 2 || (values.group_stride == 0 && problem.groups.count > 1);
    return !problem.b.pairs_rows && !groups_k(problem.groups.kind) && !broadcast && has_rows_aligned_to(values, 16);
}

// A matrix whose group stride is 0 serves every group, and is converted once.
int distinct_groups(const Matrix& matrix, const GemmProblem& problem) {
    return matrix.group_stride == 0 ? 1 : static_cast<int>(problem.groups.count);
}

i64 blocks_along_k(const Operand& operand, const GemmProblem& problem) {
    return groups_k(problem.groups.kind) ? problem.groups.scale_blocks
                                         : operand.format.scale_column(static_cast<int>(problem.k) - 1) + 1;
}

// Bytes that fill whole aligned words are packed scales already. Returns whether the operand's scales remain bytes.
bool keeps_scale_bytes(Operand& operand, const GemmProblem& problem) {
    Matrix& scales = operand.scales;
    if (!operand.format.has_packed_scales() || bytes_of(scales.dtype) != 1) {
        return false;
    }
    if (groups_k(problem.groups.kind) || scales.column_stride != 1 ||
        blocks_along_k(operand, problem) % kScalesPerWord != 0 || !has_rows_aligned_to(scales, kWordBytes)) {
        return true;
    }
    scales.dtype = DType::kInt32;
    scales.row_stride /= kWordBytes;
    scales.group_stride /= kWordBytes;
    return false;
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
            .block_size = problem.a.format.block_k,
            .scale_alignment = static_cast<int>(groups.scale_alignment)};
}

}  // namespace

template <typename Visit>
void Conversions::for_each_step(const Visit& visit) const {
    int index = 0;
    const auto visit_if_any = [&](const auto& step, const char* purpose) {
        if (step) {
            visit(index, *step, purpose);
        }
        ++index;
    };
    visit_if_any(b_unpacking_, "restores the plain layout of b");
    visit_if_any(a_values_, "expands a to FP8");
    visit_if_any(b_values_, "expands b to FP8");
    visit_if_any(a_scale_bytes_, "converts the scales of a");
    visit_if_any(b_scale_bytes_, "converts the scales of b");
    visit_if_any(scale_words_, "unpacks scales to FP32");
}

Conversions::Conversions(const GemmProblem& given, std::byte* workspace, Kept kept)
    : problem_(given), workspace_(workspace) {
    if (given.k == 0) {
        return;
    }
    Operand& a = problem_.a;
    Operand& b = problem_.b;
    if (a.format.is_fp4()) {
        a_values_ = expand_fp4(a, given.m);
    }
    if (b.format.is_prepacked() && !kept.prepacked) {
        b_unpacking_ = unpack_b();
    } else if (b.format.is_fp4() && !b.format.is_prepacked() && !can_read_fp4_b(given)) {
        b_values_ = expand_fp4(b, given.n);
    }

    const bool b_takes_words =
        kept.ue8m0 || (b.format.is_fp4() && b.format.has_row_scales() && b.format.has_mx_blocks());
    const auto from_bytes = [&](Operand& operand, i64 extent, bool packs) -> ScaleConversion {
        return {move_scales(operand, extent, blocks_along_k(operand, given), packs), true, packs};
    };
    if (keeps_scale_bytes(a, given)) {
        a_scale_bytes_ = from_bytes(a, given.m, kept.ue8m0);
    }
    if (!b.format.is_prepacked() && keeps_scale_bytes(b, given)) {
        b_scale_bytes_ = from_bytes(b, given.n, b_takes_words);
    }

    const auto from_words = [&](Operand& operand, i64 extent) {
        const i64 words = ceil_div(blocks_along_k(operand, given), kScalesPerWord);
        return move_scales(operand, extent, groups_k(given.groups.kind) ? given.groups.scale_words : words, false);
    };
    const bool unpacks_a = a.format.has_packed_scales() && !kept.ue8m0;
    const bool unpacks_b = b.format.has_packed_scales() && !b_takes_words;
    if (unpacks_a || unpacks_b) {
        scale_words_ = {.a = unpacks_a ? from_words(a, given.m) : ScaleCopy{},
                        .b = unpacks_b ? from_words(b, given.n) : ScaleCopy{},
                        .groups = block_groups_of(given)};
    }

    // The promise is about the caller's memory, and the workspace is written just before the GEMM.
    problem_.constant_weights &= !b_unpacking_ && !b_values_ && !b_scale_bytes_ && !unpacks_b;
    for_each_step([&](int index, const auto& step, const char*) {
        outline_.useful_threads.at(index) = launch_of(step).useful_threads;
    });
}

void Conversions::add_to(launch::Plan& plan, const launch::Request& request, const Gpu& gpu) const {
    int added = 0;
    for_each_step([&](int, const auto& step, const char* purpose) {
        const StepLaunch small = launch_of(step);
        const int most_ctas = launch::resident_clusters(1, small.kernel.ctas_per_sm, request, gpu);
        plan.launches.emplace(plan.launches.begin() + added++, small.kernel, small.shape(most_ctas, request.pdl),
                              purpose);
    });
    plan.workspace_bytes += outline_.workspace_bytes;
}

void Conversions::bind(launch::Binding& binding, bool pdl_trigger) const {
    for_each_step([&]<typename Step>(int, const Step& step, const char*) {
        binding.add(StepParams<Step>{step, pdl_trigger});
    });
}

// Makes the operand describe the FP8 copy, which is contiguous in the direction in which the FP4 values are paired.
Fp4Expansion Conversions::expand_fp4(Operand& operand, i64 extent) {
    const bool mn_major = operand.pairs_rows;
    const Matrix packed = mn_major ? launch::transposed(operand.values) : operand.values;
    Fp4Expansion step{.source = view_of(packed),
                      .groups = distinct_groups(packed, problem_),
                      .rows = static_cast<int>(mn_major ? problem_.k : extent),
                      .row_bytes = static_cast<int>((mn_major ? extent : problem_.k) / 2)};
    step.source.column_stride = 1;  // the caller's may be anything where a row is one byte
    const i64 matrix_bytes = step.rows * step.pitch();
    step.target = allocate(matrix_bytes, step.groups);
    const Matrix expanded{.data = step.target,
                          .dtype = DType::kE4M3,
                          .row_stride = step.pitch(),
                          .column_stride = 1,
                          .group_stride = step.groups == 1 ? 0 : matrix_bytes};
    operand.values = mn_major ? launch::transposed(expanded) : expanded;
    operand.format.element = DType::kE4M3;
    operand.pairs_rows = false;
    return step;
}

// Makes b describe row-major FP4 with MN-major words of scales, which every backend reads. Each group gets a copy.
WeightUnpacking Conversions::unpack_b() {
    Operand& b = problem_.b;
    const int groups = launch::b_matrices(problem_.groups.kind, problem_.groups.count);
    const i64 n = problem_.n;
    const i64 row_bytes = problem_.k / 2;
    const i64 words = ceil_div(problem_.k, kScaleBlock);
    WeightUnpacking step{.codes = view_of(b.values),
                         .scales = view_of(b.scales),
                         .groups = groups,
                         .rows = static_cast<int>(n),
                         .k = static_cast<int>(problem_.k)};
    step.codes.row_stride *= prepacked::kSlabRows;
    b = {.values = {allocate(n * row_bytes, groups), DType::kE2M1, row_bytes, 1, groups == 1 ? 0 : n * row_bytes},
         .scales = {allocate(n * words * kWordBytes, groups), DType::kInt32, 1, n, groups == 1 ? 0 : n * words},
         .format = kMxFp4};
    step.plain_codes = view_of(b.values);
    step.scale_words = view_of(b.scales);
    return step;
}

// Makes the operand describe an MN-major copy of its scales, as floats or as packed words.
ScaleCopy Conversions::move_scales(Operand& operand, i64 extent, i64 source_columns, bool packs) {
    const Matrix source = operand.scales;
    const int groups = distinct_groups(source, problem_);
    const int rows = operand.format.scale_row(static_cast<int>(extent) - 1) + 1;
    const i64 columns = ceil_div(blocks_along_k(operand, problem_), packs ? kScalesPerWord : 1);
    const i64 pitch = round_up(rows, kWordsPerSector);
    operand.scales = {.data = allocate(pitch * columns * kWordBytes, groups),
                      .dtype = packs ? DType::kInt32 : DType::kFP32,
                      .row_stride = 1,
                      .column_stride = pitch,
                      .group_stride = groups == 1 ? 0 : pitch * columns};
    operand.format.scale = packs ? ScaleType::kUE8M0 : ScaleType::kFP32;
    return {.source = view_of(source),
            .target = view_of(operand.scales),
            .groups = groups,
            .rows = rows,
            .source_columns = static_cast<int>(source_columns),
            .target_columns = static_cast<int>(columns)};
}

u8* Conversions::allocate(i64 matrix_bytes, int matrices) {
    u8* memory = workspace_ == nullptr ? nullptr : reinterpret_cast<u8*>(workspace_ + outline_.workspace_bytes);
    // A broadcast tensor may stand for more bytes than a size can count. The allocator then refuses this many.
    const i64 bytes = std::min<i64>(matrix_bytes, kMaxSpanBytes / matrices) * matrices;
    outline_.workspace_bytes += round_up(bytes, launch::kWorkspaceAlignment);
    return memory;
}

}  // namespace gemmsmith::generic
