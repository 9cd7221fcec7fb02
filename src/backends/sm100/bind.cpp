// Gives each launch of a plan its parameters, from the addresses of one call.
#include <bit>
#include <ostream>

#include "backends/generic/gemm_params.h"
#include "backends/sm100/plan.h"
#include "cuda/tensor_map.h"

namespace gemmsmith::sm100 {
namespace {

bool is_grouped(const generic::Input& input) {
    return input.matrices > 1 && input.values.group_stride != 0;
}

// For tiles of `box_rows` rows. With `is_template`, the K table's kernel fills in each group's address and sizes.
TensorMap map_of(const generic::Input& input, int box_rows, bool is_template, std::ostream* log) {
    const Matrix values = input.transposed ? launch::transposed(input.values) : input.values;
    const bool is_fp4 = values.dtype == DType::kE2M1;
    const u64 bytes = bytes_of(values.dtype);
    const u64 lines = is_template ? 1 : (input.transposed ? input.columns : input.rows);
    const u64 length = is_template ? 1 : (input.transposed ? input.rows : input.columns);
    const u64 line_bytes = lines == 1 ? round_up(length * bytes, 32) : values.row_stride * bytes;
    const auto block_elements = static_cast<u32>(kBlockBytes / bytes);
    const cuda::TensorMapSpec spec{
        .data = values.data,
        .dtype = values.dtype,
        .shape = {is_fp4 ? 2 * length : length, lines, static_cast<u64>(is_grouped(input) ? input.matrices : 1)},
        .byte_strides = {line_bytes, is_grouped(input) ? values.group_stride * bytes : line_bytes},
        .box = {block_elements, input.transposed ? block_elements : static_cast<u32>(box_rows), 1},
        .pads_fp4 = is_fp4};
    if (log != nullptr) {
        *log << "  map       " << spec << "\n";
    }
    return cuda::encode(spec);
}

OperandParams operand_params(const generic::Input& input, const Operand& operand) {
    const OperandFormat& format = operand.format;
    return {.scales = generic::scale_view(operand, input.matrices),
            .scale_row_shift = std::countr_zero(static_cast<unsigned>(larger(format.block_rows, 1))),
            .scale_block_shift = format.has_packed_scales() && !format.has_mx_blocks() ? 2 : 0,
            .shuffled_scales = format.has_shuffled_scales(),
            .transposed = input.transposed,
            .grouped = is_grouped(input)};
}

}  // namespace

void bind(const GemmPlan& plan, const GemmProblem& problem, launch::Binding& binding) {
    const Tiling& tiling = plan.config.tiling;
    const auto [a, b, k_table] = generic::bind(plan.preparation, plan.request, plan.pdl_trigger, problem, binding);
    // TMA takes longer to fill a row past the edge with zeros than to load one, so the box of a lone tile ends there.
    const int a_rows = tiling.ctas == 1 && !a.transposed ? std::min(tiling.m, a.rows) : tiling.loaded_rows();
    const int b_row_bytes = problem.b.format.is_fp4() ? kBlockBytes / 2 : kBlockBytes;
    const u32 instruction = instruction_descriptor(plan.config, {problem.b.format.element, b.transposed},
                                                   {problem.a.format.element, a.transposed});
    GemmParams& gemm =
        binding.add(GemmParams{.a = operand_params(a, problem.a),
                               .b = operand_params(b, problem.b),
                               .schedule = plan.schedule,
                               .group_layout = problem.groups.layout,
                               .k_groups = k_table != nullptr ? k_table->table : nullptr,
                               .output = generic::output_params(problem),
                               .k = plan.request.k,
                               .instruction = instruction,
                               .stage_bytes = tiling.ctas * (a_rows * kBlockBytes + kTileColumns * b_row_bytes),
                               .d_type = problem.d.dtype,
                               .activation = problem.epilogue.activation,
                               .has_one_b_scale = has_one_scale(problem.b.format),
                               .clears_vectors = plan.request.store == Store::kVectors,
                               .pdl_trigger = plan.pdl_trigger,
                               .watchdog_ms = plan.watchdog_ms});
    const bool is_template = k_table != nullptr;
    (is_template ? k_table->a.map : gemm.a_map) = map_of(a, a_rows, is_template, binding.log);
    (is_template ? k_table->b.map : gemm.b_map) = map_of(b, kTileColumns, is_template, binding.log);
    // Weights that only one tile reads should not push the activations out of L2.
    if (!groups_k(plan.request.grouping) && plan.request.m <= tiling.m) {
        gemm.b.policy = CachePolicy::kEvictFirst;
    }
}

}  // namespace gemmsmith::sm100
