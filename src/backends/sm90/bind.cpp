#include "backends/sm90/bind.h"

#include <algorithm>
#include <bit>
#include <ostream>

#include "cuda/tensor_map.h"

namespace gemmsmith::engine {
namespace {

struct Extents {
    std::int64_t matrices;
    std::int64_t rows;
    std::int64_t columns;
};

struct Box {
    int rows;
    int bytes = kBlockBytes;
    bool transposed = false;
};

// In a stage.
int row_bytes_of(const Matrix& matrix) {
    return matrix.dtype == DType::kE2M1 ? kFp4RowBytes : kBlockBytes;
}

cuda::TensorMapSpec spec_of(const Matrix& matrix, Extents extents, Box box) {
    const int bytes = bytes_of(matrix.dtype);
    const std::uint64_t row_bytes =
        extents.rows == 1 ? round_up(extents.columns * bytes, 16) : matrix.row_stride * bytes;
    return {.data = matrix.data,
            .dtype = matrix.dtype,
            .rank = 3,
            .shape = {static_cast<std::uint64_t>(extents.columns), static_cast<std::uint64_t>(extents.rows),
                      static_cast<std::uint64_t>(extents.matrices)},
            .byte_strides = {row_bytes, extents.matrices == 1 ? row_bytes : matrix.group_stride * bytes},
            .box = {static_cast<std::uint32_t>(box.bytes / bytes), static_cast<std::uint32_t>(box.rows), 1},
            .swizzle_bytes = box.bytes == row_bytes_of(matrix) ? box.bytes : 0};
}

TensorMap logged_map(const cuda::TensorMapSpec& spec, std::ostream* log) {
    if (log != nullptr) {
        *log << "  map       " << spec << "\n";
    }
    return cuda::encode(spec);
}

TensorMap operand_map(const Matrix& matrix, Extents extents, Box box, std::ostream* log) {
    cuda::TensorMapSpec spec = spec_of(matrix, extents, box);
    // Fetching the next block of K along with this one costs up to 7% on an H200, unless that completes the row.
    if (!box.transposed && matrix.row_stride * bytes_of(matrix.dtype) > spec.l2_promotion_bytes) {
        spec.l2_promotion_bytes = kBlockBytes;
    }
    spec.rounds_to_tf32 = matrix.dtype == DType::kFP32;
    return logged_map(spec, log);
}

// One of a and b, as the product's kernel reads it.
struct Side {
    Matrix values;
    Extents extents;
    int tile_rows;
    bool has_two_boxes;  // in a tile
    bool transposed;
    bool packed;
    bool repacked = false;
    int k_block_size = kScaleBlock;  // as in KLayout

    [[nodiscard]] Box box() const {
        if (transposed) {
            return {.rows = kBlockBytes / bytes_of(values.dtype), .transposed = true};
        }
        return {has_two_boxes ? tile_rows / 2 : tile_rows, row_bytes_of(values)};
    }

    // `paired` says that the blocks of a pair take neighbouring tiles of this operand, so one may lie past the edge.
    [[nodiscard]] Edge edge(bool paired) const {
        const int rows = static_cast<int>(extents.rows);
        if (transposed || rows % (paired ? 2 * tile_rows : tile_rows) == 0) {
            return {};
        }
        const int last_tile_row = (rows - 1) / tile_rows * tile_rows;
        return {.first_row = rows / tile_rows * tile_rows,
                .last_tile_row = last_tile_row,
                .bytes = (rows - last_tile_row) * row_bytes_of(values)};
    }

    // Encodes only the maps that some tile will use.
    void bind(TensorMap& whole, TensorMap& cut_short, const Edge& edge, std::ostream* log) const {
        if (edge.first_row > 0) {
            whole = map(log);
        }
        if (edge.bytes > 0) {
            cut_short = operand_map(values, extents, {edge.bytes / row_bytes_of(values), row_bytes_of(values)}, log);
        }
    }

    [[nodiscard]] TensorMap map(std::ostream* log) const {
        if (transposed) {
            return operand_map(plan::transposed(values), {extents.matrices, extents.columns, extents.rows}, box(), log);
        }
        return operand_map(values, extents, box(), log);
    }
};

// Returns the step's parameters, and makes `side` describe the copy.
RepackParams bind_repack(const plan::RepackStep& step, Side& side, std::byte* workspace, const auto& gemm) {
    const Matrix& values = side.values;
    const int bytes = bytes_of(values.dtype);
    RepackParams params{.source = static_cast<const u8*>(values.data),
                        .target = reinterpret_cast<u8*>(workspace + step.workspace_offset),
                        .line_stride = values.row_stride * bytes,
                        .element_stride = side.packed ? bytes : values.column_stride * bytes,
                        .target_row_stride = step.row_bytes,
                        .lines = static_cast<int>(side.extents.rows),
                        .length = static_cast<int>(side.extents.columns),
                        .groups = gemm.k_groups == nullptr ? step.matrices : gemm.schedule.groups,
                        .source_group_stride = values.group_stride * bytes,
                        .target_group_stride = side.extents.rows * step.row_bytes,
                        .k_groups = gemm.k_groups,
                        .packed = side.packed,
                        .pdl_trigger = gemm.pdl_trigger,
                        .k_block_size = side.k_block_size};
    if (step.config.transposes) {
        std::swap(params.line_stride, params.element_stride);
        std::swap(params.lines, params.length);
    }
    side.values = {.data = params.target,
                   .dtype = values.dtype,
                   .row_stride = step.row_bytes / bytes,
                   .column_stride = 1,
                   .group_stride = params.target_group_stride / bytes};
    side.packed = false;
    side.repacked = true;
    return params;
}

KOperand k_operand(const Side& side) {
    const Matrix& values = side.values;
    const int bytes = bytes_of(values.dtype);
    // The stride of a dimension of size 1 may be unaligned, and a map needs a multiple of 16.
    const i64 outer_stride = round_up((side.transposed ? values.column_stride : values.row_stride) * bytes, 16);
    KOperand operand{.data = static_cast<const u8*>(values.data),
                     .outer_stride = std::max<i64>(outer_stride, 16),
                     .rows = static_cast<int>(side.extents.rows),
                     .transposed = side.transposed,
                     .packed = side.packed};
    if (side.repacked) {
        operand.stride_of_block = i64{side.k_block_size} * bytes;
    } else if (side.packed) {
        operand.stride_of_first = side.extents.rows * bytes;
    } else {
        operand.stride_of_first = side.transposed ? operand.outer_stride : bytes;
    }
    return operand;
}

KOperand k_operand(const Side& side, std::ostream* log) {
    KOperand operand = k_operand(side);
    operand.map = operand_map(side.values, {1, 1, 1}, side.box(), log);
    return operand;
}

ScaleParams scale_params(const Matrix& scales, std::int64_t matrices) {
    return {.data = static_cast<const u8*>(scales.data),
            .row_stride = 4 * scales.row_stride,
            .block_stride = 4 * scales.column_stride,
            .group_stride = matrices == 1 ? 0 : 4 * scales.group_stride};
}

void bind_fp4_scales(GemmParams& gemm, const plan::Request& request) {
    gemm.last_steps = (request.k - 1) % kScaleBlock / kMxScaleBlock + 1;
    if (!request.b_packed_scales && request.b_scale_k == kMxScaleBlock) {
        gemm.b_step_stride = gemm.b_scales.block_stride;
        gemm.b_scales.block_stride *= kScaleBlock / kMxScaleBlock;
    }
}

void bind_operands(Parameters& parameters, const plan::Plan& plan, const GemmProblem& problem, std::byte* workspace,
                   std::ostream* log) {
    GemmParams& gemm = parameters.gemm;
    const ScheduleShape& shape = plan.schedule;
    Side a{.values = problem.a.values,
           .extents = {plan::a_matrices(shape.grouping, shape.groups), problem.m, problem.k},
           .tile_rows = shape.tile_m,
           .has_two_boxes = shape.may_multicast_a(),
           .transposed = plan.config.a_transposed,
           .packed = problem.groups.packed};
    Side b{.values = problem.b.values,
           .extents = {plan::b_matrices(shape.grouping, shape.groups), problem.n,
                       plan.config.fp4() ? problem.k / 2 : problem.k},
           .tile_rows = shape.tile_n,
           .has_two_boxes = shape.may_multicast_b() || (plan.config.tail_splits_b() && shape.splits_tail),
           .transposed = plan.config.b_transposed,
           .packed = problem.groups.packed};
    if (plan.repack_a) {
        parameters.repack_a = bind_repack(*plan.repack_a, a, workspace, gemm);
    }
    if (plan.repack_b) {
        parameters.repack_b = bind_repack(*plan.repack_b, b, workspace, gemm);
    }
    if (shape.grouping == Grouping::kSymmetric) {
        b.values = a.values;
    }
    if (shape.grouping == Grouping::kSummed) {
        gemm.term_k = round_up(plan.request.k, plan.config.block_elements());
        gemm.term_reciprocal = ~u64{0} / gemm.term_k;
    }
    gemm.a_scales = scale_params(problem.a.scales, a.extents.matrices);
    gemm.b_scales = scale_params(problem.b.scales, b.extents.matrices);
    if (plan.config.fp4()) {
        bind_fp4_scales(gemm, plan.request);
    }
    if (parameters.k_table) {
        parameters.k_table->a = k_operand(a, log);
        parameters.k_table->b = k_operand(b, log);
        return;
    }
    if (plan.config.has_known_tiles()) {
        gemm.a_edge = a.edge(shape.may_multicast_b());
    }
    gemm.b_edge = b.edge(shape.may_multicast_a());
    a.bind(gemm.a, gemm.a_short, gemm.a_edge, log);
    b.bind(gemm.b, gemm.b_short, gemm.b_edge, log);
    if (plan.config.short_box_rows() > 0) {
        gemm.a_short = operand_map(a.values, a.extents, {plan.config.short_box_rows()}, log);
    }
}

OutputParams output_params(const GemmProblem& problem) {
    const int bytes = bytes_of(problem.d.dtype);
    const bool is_single = plan::d_matrices(problem.groups.kind, problem.groups.count) == 1;
    return {.d = static_cast<u8*>(problem.d.data),
            .c = static_cast<const u8*>(problem.c.data),
            .bias = static_cast<const u8*>(problem.bias.data),
            .d_stride = problem.d.row_stride * bytes,
            .d_group_stride = is_single ? 0 : problem.d.group_stride * bytes,
            .c_stride = problem.c.row_stride * bytes,
            .c_group_stride = is_single ? 0 : problem.c.group_stride * bytes,
            .bias_stride = problem.bias.column_stride * bytes_of(problem.bias.dtype),
            .alpha = problem.alpha,
            .beta = problem.beta,
            .gaps = problem.gaps,
            .bias_type = problem.bias.dtype,
            .affine = problem.bias.data != nullptr || problem.alpha != 1};
}

void bind_output(GemmParams& gemm, const plan::Plan& plan, const GemmProblem& problem, std::ostream* log) {
    const int bytes = bytes_of(problem.d.dtype);
    const Extents extents{plan::d_matrices(problem.groups.kind, problem.groups.count), problem.m,
                          problem.gaps.width(static_cast<int>(problem.n))};
    gemm.output = output_params(problem);
    gemm.output.accumulates = plan::accumulates_in_place(problem);
    gemm.output.policy = plan.d_policy;
    if (plan.config.tiling.swap_ab() || plan.config.store == Store::kElements) {
        return;
    }
    const int row_bytes = plan.schedule.tile_n * bytes;
    if (gemm.output.accumulates && plan.prefetch_rows > 0) {
        gemm.prefetch_rows = plan.prefetch_rows;
        gemm.d_rows = logged_map(spec_of(problem.d, extents, {plan.prefetch_rows, row_bytes}), log);
    }
    if (row_bytes >= kBlockBytes) {
        gemm.d = logged_map(spec_of(problem.d, extents, {kWarpRows}), log);
    }
    if (row_bytes % kBlockBytes != 0) {
        gemm.d_tail = logged_map(spec_of(problem.d, extents, {kWarpRows, row_bytes % kBlockBytes}), log);
    }
}

void bind_k_table(auto& parameters, const auto& plan, const GemmProblem& problem, std::byte* workspace) {
    if (plan.k_table) {
        parameters.k_table = {.layout = {.values = problem.groups.layout,
                                         .grouping = plan.schedule.grouping,
                                         .groups = plan.schedule.groups,
                                         .alignment = plan.schedule.alignment,
                                         .k = plan.request.k,
                                         .blocks = plan.request.k_group_blocks,
                                         .block_size = plan.request.a_scale_k,
                                         .scale_alignment = static_cast<int>(problem.groups.scale_alignment)},
                              .table = reinterpret_cast<KGroup*>(workspace),
                              .pdl_trigger = plan.pdl_trigger};
        parameters.gemm.k_groups = parameters.k_table->table;
    }
}

PortableOperand portable_operand(const Side& side, const Operand& operand, const PortableConfig& config) {
    const int bytes = bytes_of(side.values.dtype);
    const bool packed_scales = operand.scales.dtype == DType::kInt32;
    const int k_per_word = packed_scales ? kScaleBlock : operand.k_per_scale;
    const KOperand groups = k_operand(side);
    return {.data = groups.data,
            .row_stride = side.values.row_stride * bytes,
            .group_stride = side.extents.matrices == 1 ? 0 : side.values.group_stride * bytes,
            .stride_of_first = groups.stride_of_first,
            .stride_of_block = groups.stride_of_block,
            .packed = side.packed,
            .packed_scales = packed_scales,
            .shuffled_scales = operand.shuffled_scales,
            .scales = scale_params(operand.scales, side.extents.matrices),
            .scale_row_shift = std::countr_zero(static_cast<unsigned>(operand.rows_per_scale)),
            .scale_k_shift = config.fine_scales && k_per_word == kScaleBlock ? 2 : 0};
}

void bind_operands(PortableParameters& parameters, const plan::PortablePlan& plan, const GemmProblem& problem,
                   std::byte* workspace) {
    const Groups& groups = problem.groups;
    const auto side_of = [&](const Operand& operand, int matrices, std::int64_t rows) {
        return Side{.values = operand.values,
                    .extents = {matrices, rows, problem.k},
                    .packed = groups.packed,
                    .k_block_size = plan.request.a_scale_k};
    };
    Side a = side_of(problem.a, plan::a_matrices(groups.kind, groups.count), problem.m);
    Side b = side_of(problem.b, plan::b_matrices(groups.kind, groups.count), problem.n);
    if (plan.repack_a) {
        parameters.repack_a = bind_repack(*plan.repack_a, a, workspace, parameters.gemm);
    }
    if (plan.repack_b) {
        parameters.repack_b = bind_repack(*plan.repack_b, b, workspace, parameters.gemm);
    }
    parameters.gemm.a = portable_operand(a, problem.a, plan.config);
    parameters.gemm.b = portable_operand(groups.kind == Grouping::kSymmetric ? a : b, problem.b, plan.config);
    if (parameters.k_table) {
        parameters.k_table->a = k_operand(a);
        parameters.k_table->b = k_operand(b);
    }
}

bool takes_four_columns(const OutputParams& output, const GemmProblem& problem) {
    const ColumnGaps& gaps = problem.gaps;
    const i64 columns = problem.n | (gaps.mid == 0 ? 0 : gaps.left | gaps.mid | gaps.right);
    const i64 bytes = reinterpret_cast<i64>(output.d) | reinterpret_cast<i64>(output.c) | output.d_group_stride |
                      output.c_group_stride | (problem.m == 1 ? 0 : output.d_stride | output.c_stride);
    return columns % 4 == 0 && bytes % (i64{4} * bytes_of(problem.d.dtype)) == 0;
}

}  // namespace

Parameters bind(const plan::Plan& plan, const GemmProblem& problem, std::byte* workspace, std::ostream* log) {
    Parameters parameters{.gemm = {.schedule = plan.schedule,
                                   .group_layout = problem.groups.layout,
                                   .layout = plan.layout,
                                   .preload_blocks = plan.preload_blocks,
                                   .prefetch_blocks = plan.launch.dependent ? plan.prefetch_blocks : 0,
                                   .pdl_trigger_late = plan.pdl_trigger_late,
                                   .constant_layout = plan.request.constant_layout,
                                   .clears_padding_last = plan.clears_padding_last,
                                   .b_policy = plan.b_policy,
                                   .pdl_trigger = plan.pdl_trigger}};
    bind_k_table(parameters, plan, problem, workspace);
    if (problem.k > 0) {
        bind_operands(parameters, plan, problem, workspace, log);
    }
    if (!plan.config.swiglu) {
        bind_output(parameters.gemm, plan, problem, log);
    }
    return parameters;
}

PortableParameters bind(const plan::PortablePlan& plan, const GemmProblem& problem, std::byte* workspace,
                        std::ostream* /*log*/) {
    const OutputParams output = output_params(problem);
    PortableParameters parameters{.gemm = {.schedule = plan.schedule,
                                           .group_layout = problem.groups.layout,
                                           .output = output,
                                           .d_type = problem.d.dtype,
                                           .stores_vectors = takes_four_columns(output, problem),
                                           .pdl_trigger = plan.pdl_trigger,
                                           .k = plan.request.k,
                                           .terms = plan.request.terms(),
                                           .stages = plan.choice.stages}};
    bind_k_table(parameters, plan, problem, workspace);
    if (problem.k > 0) {
        bind_operands(parameters, plan, problem, workspace);
    }
    return parameters;
}

}  // namespace gemmsmith::engine
