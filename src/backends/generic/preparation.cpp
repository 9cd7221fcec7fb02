#include "backends/generic/preparation.h"

#include <algorithm>

#include "launch/entry_point.h"
#include "launch/planning.h"

namespace gemmsmith {

jit::KernelSource source_of(const RepackConfig& config) {
    return launch::write_source(
        {.name = concat(config.transposes ? "repack_transposed_" : "repack_", 8 * config.element_bytes, "bit"),
         .header = "kernels/generic/repack/repack.cuh",
         .definitions = launch::define_config(config),
         .function = "generic::repack<kConfig>",
         .params = "RepackParams",
         .threads = RepackConfig::kThreads});
}

namespace generic {
namespace {

// For an operand that is read in place. If it is `packed`, each of its groups is a row-major matrix of its own.
KOperand groups_of(const Input& input, bool packed) {
    const Matrix& values = input.values;
    const i64 bytes = bytes_of(values.dtype);
    // The stride of a dimension of size 1 may be unaligned, and a tensor map needs a positive multiple of 16.
    const i64 stride = (input.transposed ? values.column_stride : values.row_stride) * bytes;
    const i64 outer_stride = std::max<i64>(round_up(stride, 16), 16);
    const i64 k_stride = input.transposed ? outer_stride : bytes;
    return {.data = static_cast<const u8*>(values.data),
            .stride_of_first = packed ? input.rows * bytes : k_stride,
            .outer_stride = outer_stride,
            .rows = input.rows,
            .transposed = input.transposed,
            .packed = packed};
}

// Completes the repack's parameters, and makes `input` describe the copy.
void bind_repack(const RepackStep& step, RepackParams& params, Input& input, std::byte* workspace) {
    const Matrix source = input.values;
    const int bytes = bytes_of(source.dtype);
    params.source = static_cast<const u8*>(source.data);
    params.target = reinterpret_cast<u8*>(workspace + step.workspace_offset);
    params.line_stride = source.row_stride * bytes;
    params.element_stride = params.packed ? bytes : source.column_stride * bytes;
    params.target_row_stride = step.row_bytes;
    params.lines = input.rows;
    params.length = input.columns;
    params.source_group_stride = source.group_stride * bytes;
    params.target_group_stride = input.rows * step.row_bytes;
    if (step.config.transposes) {
        std::swap(params.line_stride, params.element_stride);
        std::swap(params.lines, params.length);
    }
    input.values = {.data = params.target,
                    .dtype = source.dtype,
                    .row_stride = step.row_bytes / bytes,
                    .column_stride = 1,
                    .group_stride = params.target_group_stride / bytes};
    input.groups = {.data = params.target,
                    .stride_of_block = i64{params.k_block_size} * bytes,
                    .outer_stride = std::max<i64>(step.row_bytes, 16),
                    .rows = input.rows};
}

}  // namespace

jit::KernelSource source_of(const KTableConfig& /*config*/) {
    return launch::write_source({.name = "k_group_spans",
                                 .header = "kernels/generic/repack/k_table.cuh",
                                 .function = "generic::write_k_table",
                                 .params = "KTableParams"});
}

Preparation preparation_for(const launch::Request& request, const Gpu& gpu) {
    using launch::Access;
    constexpr int kCtasPerSm = 8;
    Preparation steps;
    const auto repack_step = [&](Access access, int matrices, int rows) -> std::optional<RepackStep> {
        if (access != Access::kRepack && access != Access::kRepackTransposed) {
            return std::nullopt;
        }
        const std::int64_t k =
            groups_k(request.grouping) ? std::int64_t{request.k_group_blocks} * request.a.block_k : request.k;
        const RepackConfig config{.element_bytes = bytes_of(request.a.element),
                                  .transposes = access == Access::kRepackTransposed};
        const i64 tiles = config.transposes ? config.tiles(request.k, rows) : config.tiles(rows, request.k);
        const RepackStep step{
            .config = config,
            .launch = launch::looping_shape(matrices * tiles, RepackConfig::kThreads, kCtasPerSm, request, gpu),
            .workspace_offset = steps.workspace_bytes,
            .row_bytes = round_up(k * config.element_bytes, 32),
            .matrices = matrices};
        // A broadcast operand may stand for more bytes than a size can count. The allocator then refuses this many.
        constexpr double kTooMany = 0x1p60;
        const double bytes = std::min(kTooMany, static_cast<double>(step.row_bytes) * rows * matrices);
        steps.workspace_bytes += round_up(static_cast<std::size_t>(bytes), launch::kWorkspaceAlignment);
        return step;
    };

    if (groups_k(request.grouping)) {
        constexpr int kWarps = KTableParams::kWarps;  // each writes one group's entry at a time
        steps.k_table = launch::looping_shape(ceil_div(request.groups, kWarps), 32 * kWarps, kCtasPerSm, request, gpu);
        steps.workspace_bytes = round_up(request.groups * sizeof(KGroup), launch::kWorkspaceAlignment);
    }
    steps.repack_a = repack_step(request.a_access, launch::a_matrices(request.grouping, request.groups), request.m);
    if (request.grouping != Grouping::kSymmetric) {
        steps.repack_b = repack_step(request.b_access, launch::b_matrices(request.grouping, request.groups), request.n);
    }
    return steps;
}

Inputs bind(const Preparation& preparation, const launch::Request& request, bool pdl_trigger,
            const GemmProblem& problem, launch::Binding& binding) {
    const Groups& groups = problem.groups;
    KTableParams* k_table = nullptr;
    if (preparation.k_table) {
        k_table = &binding.add(KTableParams{.layout = {.values = groups.layout,
                                                       .grouping = request.grouping,
                                                       .groups = request.groups,
                                                       .alignment = request.alignment,
                                                       .k = request.k,
                                                       .blocks = request.k_group_blocks,
                                                       .block_size = request.a.block_k,
                                                       .scale_alignment = static_cast<int>(groups.scale_alignment)},
                                            .table = reinterpret_cast<KGroup*>(binding.workspace),
                                            .pdl_trigger = pdl_trigger});
    }
    if (problem.k == 0) {
        return {.k_table = k_table};
    }
    const auto bind_input = [&](const Operand& operand, int matrices, int rows, launch::Access access,
                                const std::optional<RepackStep>& repack) {
        Input input{.values = operand.values,
                    .matrices = matrices,
                    .rows = rows,
                    .columns = operand.format.is_fp4() ? request.k / 2 : request.k,
                    .transposed = access == launch::Access::kTransposed};
        if (repack) {
            const RepackParams params{.groups = k_table != nullptr ? request.groups : repack->matrices,
                                      .k_groups = k_table != nullptr ? k_table->table : nullptr,
                                      .packed = groups.packed,
                                      .pdl_trigger = pdl_trigger,
                                      .k_block_size = request.a.block_k};
            bind_repack(*repack, binding.add(params), input, binding.workspace);
        } else {
            input.groups = groups_of(input, groups.packed);
        }
        return input;
    };
    const Input a = bind_input(problem.a, launch::a_matrices(groups.kind, groups.count), request.m, request.a_access,
                               preparation.repack_a);
    const Input b = groups.kind == Grouping::kSymmetric
                        ? a
                        : bind_input(problem.b, launch::b_matrices(groups.kind, groups.count), request.n,
                                     request.b_access, preparation.repack_b);
    if (k_table != nullptr) {
        k_table->a = a.groups;
        k_table->b = b.groups;
    }
    return {a, b, k_table};
}

}  // namespace generic
}  // namespace gemmsmith
