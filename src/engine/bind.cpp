#include "engine/bind.h"

#include <algorithm>
#include <ostream>

#include "cuda/tensor_map.h"

namespace gemmsmith::engine {
namespace {

struct Box {
    int rows;
    int bytes;
};

TensorMap tensor_map(const Matrix& matrix, std::int64_t rows, std::int64_t columns, Box box, std::ostream* log) {
    const int bytes = bytes_of(matrix.dtype);
    const std::uint64_t row_bytes = rows == 1 ? round_up(columns * bytes, 16) : matrix.row_stride * bytes;
    const cuda::TensorMapSpec spec{
        .data = matrix.data,
        .dtype = matrix.dtype,
        .rank = 3,
        .shape = {static_cast<std::uint64_t>(columns), static_cast<std::uint64_t>(rows), 1},
        .byte_strides = {row_bytes, row_bytes},
        .box = {static_cast<std::uint32_t>(box.bytes / bytes), static_cast<std::uint32_t>(box.rows), 1},
        .swizzle_bytes = box.bytes == kBlockBytes ? kBlockBytes : 0};
    if (log != nullptr) {
        *log << "  map       " << spec << "\n";
    }
    return cuda::encode(spec);
}

ScaleParams scale_params(const Matrix& scales) {
    return {static_cast<const u8*>(scales.data), 4 * scales.row_stride, 4 * scales.column_stride};
}

OutputParams output_params(const plan::Plan& plan, const GemmProblem& problem) {
    const int bytes = bytes_of(problem.d.dtype);
    return {.d = static_cast<u8*>(problem.d.data),
            .c = static_cast<const u8*>(problem.c.data),
            .bias = static_cast<const u8*>(problem.bias.data),
            .d_stride = problem.d.row_stride * bytes,
            .c_stride = problem.c.row_stride * bytes,
            .bias_stride = problem.bias.column_stride * bytes_of(problem.bias.dtype),
            .alpha = problem.alpha,
            .bias_type = problem.bias.dtype,
            .affine = problem.bias.data != nullptr || problem.alpha != 1,
            .accumulates = plan::accumulates_in_place(problem),
            .policy = plan.d_policy};
}

void bind_operands(GemmParams& params, const GemmProblem& problem, std::ostream* log) {
    const ScheduleShape& shape = params.schedule;
    // The copy engine is slow to fill rows past the edge with zeros, so a box is no taller than its operand.
    const auto bind = [&](TensorMap& map, const Matrix& values, int rows, int tile_rows, bool shared) {
        const int box_rows = shared ? tile_rows / 2 : std::min(rows, tile_rows);
        map = tensor_map(values, rows, problem.k, {box_rows, kBlockBytes}, log);
        params.stage_bytes += (shared ? tile_rows : box_rows) * kBlockBytes;
    };
    bind(params.a, problem.a.values, shape.m, shape.tile_m, shape.sharing == Sharing::kA);
    bind(params.b, problem.b.values, shape.n, shape.tile_n, shape.sharing == Sharing::kB);
}

void bind_output_maps(GemmParams& params, const GemmConfig& config, const GemmProblem& problem, std::ostream* log) {
    const int row_bytes = config.tiling.n() * bytes_of(config.d);
    if (row_bytes >= kBlockBytes) {
        params.d = tensor_map(problem.d, problem.m, problem.n, {kWarpRows, kBlockBytes}, log);
    }
    if (row_bytes % kBlockBytes != 0) {
        params.d_tail = tensor_map(problem.d, problem.m, problem.n, {kWarpRows, row_bytes % kBlockBytes}, log);
    }
}

}  // namespace

RepackParams bind_repack(const plan::RepackStep& step, Matrix& values, std::int64_t rows, std::int64_t k,
                         std::byte* scratch) {
    const int bytes = bytes_of(values.dtype);
    RepackParams params{.source = static_cast<const u8*>(values.data),
                        .target = reinterpret_cast<u8*>(scratch + step.scratch_offset),
                        .line_stride = values.row_stride * bytes,
                        .element_stride = values.column_stride * bytes,
                        .target_row_stride = step.row_bytes,
                        .lines = static_cast<int>(rows),
                        .length = static_cast<int>(k)};
    if (step.config.transposes) {
        std::swap(params.line_stride, params.element_stride);
        std::swap(params.lines, params.length);
    }
    values = {.data = params.target, .dtype = values.dtype, .row_stride = step.row_bytes / bytes, .column_stride = 1};
    return params;
}

GemmParams bind_gemm(const plan::Plan& plan, const GemmProblem& problem, std::ostream* log) {
    GemmParams params{.schedule = plan.schedule,
                      .layout = plan.layout,
                      .a_scales = scale_params(problem.a.scales),
                      .b_scales = scale_params(problem.b.scales),
                      .output = output_params(plan, problem),
                      .head_start = plan.head_start,
                      .a_policy = plan.a_policy,
                      .b_policy = plan.b_policy};
    if (problem.k > 0) {
        bind_operands(params, problem, log);
    }
    if (!plan.config.tiling.skinny() && plan.config.store == Store::kVectors) {
        bind_output_maps(params, plan.config, problem, log);
    }
    return params;
}

}  // namespace gemmsmith::engine
