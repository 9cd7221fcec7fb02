// Gives each launch of a plan its parameters, from the addresses of one call.
#include <bit>

#include "backends/generic/gemm_params.h"
#include "backends/portable/plan.h"

namespace gemmsmith::portable {
namespace {

PortableOperand operand_params(const generic::Input& input, const Operand& operand, const PortableConfig& config) {
    const OperandFormat& format = operand.format;
    const MatrixView values = generic::grouped_view(input.values, input.matrices);
    const bool word_covers_block = format.has_packed_scales() || !format.has_mx_blocks();
    return {.data = values.data,
            .row_stride = values.row_stride,
            .group_stride = values.group_stride,
            .stride_of_first = input.groups.stride_of_first,
            .stride_of_block = input.groups.stride_of_block,
            .packed = input.groups.packed,
            .packed_scales = format.has_packed_scales(),
            .shuffled_scales = format.has_shuffled_scales(),
            .scales = generic::scale_view(operand, input.matrices),
            .scale_row_shift = std::countr_zero(static_cast<unsigned>(larger(format.block_rows, 1))),
            .scale_k_shift = config.a.has_mx_blocks() && word_covers_block ? 2 : 0};
}

bool takes_four_columns(const OutputParams& output, const GemmProblem& problem) {
    const ColumnGaps& gaps = output.gaps;
    const i64 columns = problem.n | (gaps.mid == 0 ? 0 : gaps.left | gaps.mid | gaps.right);
    const i64 bytes = reinterpret_cast<i64>(output.d) | reinterpret_cast<i64>(output.c) | output.d_group_stride |
                      output.c_group_stride | (problem.m == 1 ? 0 : output.d_stride | output.c_stride);
    return columns % 4 == 0 && bytes % (i64{4} * bytes_of(problem.d.dtype)) == 0;
}

}  // namespace

void bind(const GemmPlan& plan, const GemmProblem& problem, launch::Binding& binding) {
    const auto [a, b, k_table] = generic::bind(plan.preparation, plan.request, plan.pdl_trigger, problem, binding);
    const OutputParams output = generic::output_params(problem);
    binding.add(PortableGemmParams{.a = problem.k > 0 ? operand_params(a, problem.a, plan.config) : PortableOperand{},
                                   .b = problem.k > 0 ? operand_params(b, problem.b, plan.config) : PortableOperand{},
                                   .schedule = plan.schedule,
                                   .group_layout = problem.groups.layout,
                                   .k_groups = k_table != nullptr ? k_table->table : nullptr,
                                   .output = output,
                                   .d_type = problem.d.dtype,
                                   .stores_vectors = takes_four_columns(output, problem),
                                   .pdl_trigger = plan.pdl_trigger,
                                   .k = plan.request.k,
                                   .terms = plan.request.terms(),
                                   .stages = plan.choice.stages,
                                   .early_stages = plan.early_stages});
}

}  // namespace gemmsmith::portable
