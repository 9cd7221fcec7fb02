// Gives each launch of a plan its parameters, from the addresses of one call.
#include <bit>
#include <ostream>
#include <random>
#include <utility>

#include "backends/generic/gemm_params.h"
#include "backends/sm90/plan.h"
#include "core/os/fork_safe.h"
#include "cuda/tensor_map.h"

namespace gemmsmith::sm90 {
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

// Of one row in a pipeline stage.
int row_bytes_of(const Matrix& matrix) {
    return matrix.dtype == DType::kE2M1 ? kFp4RowBytes : kBlockBytes;
}

cuda::TensorMapSpec spec_of(const Matrix& matrix, Extents extents, Box box) {
    const int bytes = bytes_of(matrix.dtype);
    const std::uint64_t row_bytes =
        extents.rows == 1 ? round_up(extents.columns * bytes, 16) : matrix.row_stride * bytes;
    return {.data = matrix.data,
            .dtype = matrix.dtype,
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
    // TMA fetches single lines of 128 bytes into L2. Fetching the next block of K as well costs up to 7% on an H200,
    // unless that completes the row.
    if (!box.transposed && matrix.row_stride * bytes_of(matrix.dtype) > spec.l2_promotion_bytes) {
        spec.l2_promotion_bytes = kBlockBytes;
    }
    spec.rounds_to_tf32 = matrix.dtype == DType::kFP32;
    return logged_map(spec, log);
}

// How TMA loads the tiles of a or b.
struct TileMaps {
    const generic::Input& input;
    int tile_rows;
    bool has_two_boxes;  // in a tile, so that each CTA can multicast one
    std::ostream* log;

    [[nodiscard]] Box box() const {
        if (input.transposed) {
            return {.rows = kBlockBytes / bytes_of(input.values.dtype), .transposed = true};
        }
        return {has_two_boxes ? tile_rows / 2 : tile_rows, row_bytes_of(input.values)};
    }

    [[nodiscard]] TensorMap map(Box shape) const {
        if (shape.transposed) {
            return operand_map(launch::transposed(input.values), {input.matrices, input.columns, input.rows}, shape,
                               log);
        }
        return operand_map(input.values, {input.matrices, input.rows, input.columns}, shape, log);
    }

    // The K table's kernel fills in each group's address and size.
    [[nodiscard]] TensorMap group_template() const { return operand_map(input.values, {1, 1, 1}, box(), log); }

    // If the two CTAs of a cluster take adjacent tiles of this operand, one of those may lie past its end.
    [[nodiscard]] Edge edge(bool cluster_takes_two) const {
        const int rows = input.rows;
        if (input.transposed || rows % (cluster_takes_two ? 2 * tile_rows : tile_rows) == 0) {
            return {};
        }
        const int last_tile_row = (rows - 1) / tile_rows * tile_rows;
        return {.first_row = rows / tile_rows * tile_rows,
                .last_tile_row = last_tile_row,
                .bytes = (rows - last_tile_row) * row_bytes_of(input.values)};
    }

    // Encodes only the maps that some tile will use.
    void encode(TensorMap& whole, TensorMap& cut_short, const Edge& edge) const {
        if (edge.first_row > 0) {
            whole = map(box());
        }
        if (edge.bytes > 0) {
            cut_short = map({edge.bytes / row_bytes_of(input.values), row_bytes_of(input.values)});
        }
    }
};

// A box is the gate rows or the up rows of a tile. Interleaved runs become matrices of their own, which TMA gathers.
cuda::TensorMapSpec gate_up_spec(const generic::Input& b, bool interleaved) {
    const u64 experts = b.matrices;
    const u64 rows = interleaved ? 2 * kInterleavedRun : b.rows;
    const u64 matrix_bytes = interleaved || experts == 1 ? rows * b.values.row_stride : b.values.group_stride;
    const u32 box_rows = interleaved ? kInterleavedRun : kScaleBlock;
    return {.data = b.values.data,
            .shape = {static_cast<u64>(b.columns), rows, experts * b.rows / rows},
            .byte_strides = {static_cast<u64>(b.values.row_stride), matrix_bytes},
            .box = {kBlockBytes, box_rows, kScaleBlock / box_rows}};
}

void bind_values(GemmParams& gemm, const GemmPlan& plan, const generic::Inputs& inputs, std::ostream* log) {
    const GemmConfig& config = plan.config;
    const ScheduleShape& shape = plan.schedule;
    const TileMaps a{inputs.a, shape.tile_m, shape.may_multicast_a(), log};
    const TileMaps b{inputs.b, shape.tile_n, shape.may_multicast_b() || (config.tail_splits_b() && shape.splits_tail),
                     log};
    if (inputs.k_table != nullptr) {
        inputs.k_table->a.map = a.group_template();
        inputs.k_table->b.map = b.group_template();
        return;
    }
    if (shape.grouping == Grouping::kSummed) {
        gemm.term_k = round_up(plan.request.k, config.block_elements());
        gemm.term_reciprocal = ~u64{0} / gemm.term_k;
    }
    if (config.has_slots()) {
        gemm.b = b.map(b.box());
        return;
    }
    if (config.loads_a_by_tma()) {
        gemm.a_edge = config.has_known_tiles() ? a.edge(shape.may_multicast_b()) : Edge{};
        a.encode(gemm.a, gemm.a_short, gemm.a_edge);
    }
    if (config.swiglu()) {
        gemm.b = logged_map(gate_up_spec(inputs.b, plan.request.epilogue.gate == Gate::kInterleavedSwiglu), log);
    } else {
        gemm.b_edge = b.edge(shape.may_multicast_a());
        b.encode(gemm.b, gemm.b_short, gemm.b_edge);
    }
    if (config.short_box_rows() > 0) {
        gemm.a_short = a.map({config.short_box_rows()});
    }
}

// Makes each column of the view a whole block of K. Returns the stride between the floats of a block, if it has four.
i64 merge_steps(MatrixView& scales, const OperandFormat& format) {
    const bool has_four = format.has_mx_blocks() && !format.has_packed_scales();
    return has_four ? std::exchange(scales.column_stride, scales.column_stride * (kScaleBlock / kMxScaleBlock)) : 0;
}

void bind_scales(GemmParams& gemm, const GemmPlan& plan, const GemmProblem& problem, const generic::Inputs& inputs) {
    gemm.a_scales = generic::scale_view(problem.a, inputs.a.matrices);
    gemm.b_scales = generic::scale_view(problem.b, inputs.b.matrices);
    gemm.b_step_stride = merge_steps(gemm.b_scales, problem.b.format);
    gemm.last_steps = static_cast<int>((problem.k - 1) % kScaleBlock / kMxScaleBlock + 1);
    if (plan.config.has_step_scales()) {
        const u32 block_rows = std::max(problem.b.format.block_rows, 1);
        gemm.a_step_stride = merge_steps(gemm.a_scales, problem.a.format);
        gemm.step_scales = {.a_packed = problem.a.format.has_packed_scales(),
                            .b_packed = problem.b.format.has_packed_scales(),
                            .b_row_shift = static_cast<u8>(std::countr_zero(block_rows))};
    }
}

void bind_prologue(GemmParams& gemm, const GemmPlan& plan, const GemmProblem& problem, const Prologue& prologue) {
    const MatrixView source = view_of(prologue.source);
    const GateFunction gate = prologue.gate.value_or(GateFunction{});
    gemm.prologue = {.source = source.data,
                     .row_stride = source.row_stride,
                     .to_up = gate.has_up() ? problem.k * source.column_stride : 0,
                     .k = plan.request.k,
                     .resident = plan.resident_a,
                     .divisor = Divisor::of(plan.config.has_slots() ? plan.schedule.k_blocks : plan.schedule.m),
                     .gate = gate,
                     .ue8m0 = prologue.ue8m0};
    if (problem.groups.slots != nullptr) {
        gemm.slots = *problem.groups.slots;
    }
}

void bind_output(GemmParams& gemm, const GemmPlan& plan, const GemmProblem& problem, std::ostream* log) {
    gemm.output = generic::output_params(problem);
    if (const auto& swiglu = problem.epilogue.swiglu) {
        const MatrixView scales = view_of(swiglu->d_scales);
        gemm.swiglu = {.scales = scales.data,
                       .scale_row_stride = scales.row_stride,
                       .scale_column_stride = scales.column_stride,
                       .row_weights = swiglu->row_weights,
                       .function = swiglu->function,
                       .interleaved = swiglu->interleaved,
                       .ue8m0 = swiglu->ue8m0};
        return;
    }
    gemm.output.accumulates = launch::accumulates_in_place(problem);
    gemm.output.policy = plan.d_policy;
    if (plan.config.tiling.swap_ab() || plan.config.store == Store::kElements) {
        return;
    }
    const Extents extents{launch::d_matrices(problem.groups.kind, problem.groups.count), problem.m,
                          problem.epilogue.gaps.width(plan.request.n)};
    const int row_bytes = plan.schedule.tile_n * plan.config.d_bytes();
    if (gemm.output.accumulates && plan.prefetch_rows > 0) {
        gemm.prefetch_rows = plan.prefetch_rows;
        gemm.d_rows = logged_map(spec_of(problem.d, extents, {plan.prefetch_rows, row_bytes}), log);
    }
    if (plan.config.loads_c_by_tma()) {
        gemm.c = operand_map(problem.epilogue.c, extents, {plan.schedule.tile_m}, log);
    }
    if (row_bytes >= kBlockBytes) {
        gemm.d = logged_map(spec_of(problem.d, extents, {kWarpRows}), log);
    }
    if (row_bytes % kBlockBytes != 0) {
        gemm.d_tail = logged_map(spec_of(problem.d, extents, {kWarpRows, row_bytes % kBlockBytes}), log);
    }
}

// Random, so that no data that the workspace held before can be made to look like a counter or a flag. It is never 0.
u64 workspace_key() {
    static constinit Lazy<u64> key;
    return key.get([] {
        std::random_device entropy;
        return std::uniform_int_distribution<u64>(1)(entropy);
    });
}

void bind_optional_workspace(GemmParams& gemm, const GemmPlan& plan, std::byte* workspace) {
    gemm.workspace_key = workspace_key();
    if (plan.lead_blocks > 0) {
        gemm.counter = reinterpret_cast<CounterState*>(workspace);
        gemm.lead_blocks = plan.lead_blocks;
    }
    if (plan.config.tiling.streams_k) {
        const OptionalWorkspace offsets(plan);
        gemm.stream_k = {reinterpret_cast<u64*>(workspace + offsets.flags),
                         reinterpret_cast<u8*>(workspace + offsets.sums)};
    }
}

}  // namespace

GemmParams& bind(const GemmPlan& plan, const GemmProblem& problem, launch::Binding& binding) {
    const generic::Inputs inputs = generic::bind(plan.preparation, plan.request, plan.pdl_trigger, problem, binding);
    GemmParams& gemm = binding.add(GemmParams{.schedule = plan.schedule,
                                              .group_layout = problem.groups.layout,
                                              .layout = plan.layout,
                                              .preload_blocks = plan.preload_blocks,
                                              .prefetch_blocks = plan.launch.dependent ? plan.prefetch_blocks : 0,
                                              .pdl_trigger = plan.pdl_trigger,
                                              .pdl_trigger_late = plan.pdl_trigger_late,
                                              .constant_layout = plan.request.constant_layout,
                                              .clears_padding_last = plan.clears_padding_last,
                                              .b_policy = plan.b_policy,
                                              .k_groups = inputs.k_table != nullptr ? inputs.k_table->table : nullptr,
                                              .watchdog_ms = plan.watchdog_ms});
    if (plan.config.uses_first_wave()) {
        gemm.first_wave = FirstWave::of(plan.schedule);
    }
    if (problem.k > 0) {
        bind_values(gemm, plan, inputs, binding.log);
        bind_scales(gemm, plan, problem, inputs);
    }
    if (binding.optional_workspace != nullptr) {
        bind_optional_workspace(gemm, plan, binding.optional_workspace);
    }
    if (const auto& sources = problem.groups.row_sources) {
        gemm.gathered = {static_cast<const u8*>(problem.a.values.data), *sources,
                         static_cast<u32>(problem.a.values.row_stride)};
    }
    if (problem.prologue) {
        bind_prologue(gemm, plan, problem, *problem.prologue);
    }
    bind_output(gemm, plan, problem, binding.log);
    return gemm;
}

}  // namespace gemmsmith::sm90
