// Gives each launch of a plan its parameters, from the addresses of one call.
#include <ostream>

#include "backends/generic/gemm_params.h"
#include "backends/sm90/packed/plan.h"
#include "cuda/tensor_map.h"

namespace gemmsmith::sm90::packed {
namespace {

// A tensor of `matrices` matrices whose rows are contiguous, with the sizes of a box. Columns count elements.
struct Boxes {
    DType dtype;
    i64 columns;
    i64 rows;
    int matrices;
    int box_columns;
    int box_rows;
    int swizzle_bytes = 0;
};

TensorMap map_of(const MatrixView& view, const Boxes& boxes, std::ostream* log) {
    const u64 row_bytes = boxes.rows == 1 ? round_up(boxes.columns * bytes_of(boxes.dtype), 16) : view.row_stride;
    const cuda::TensorMapSpec spec{
        .data = view.data,
        .dtype = boxes.dtype,
        .shape = {static_cast<u64>(boxes.columns), static_cast<u64>(boxes.rows), static_cast<u64>(boxes.matrices)},
        .byte_strides = {row_bytes, boxes.matrices > 1 ? static_cast<u64>(view.group_stride) : row_bytes},
        .box = {static_cast<u32>(boxes.box_columns), static_cast<u32>(boxes.box_rows), 1},
        .swizzle_bytes = boxes.swizzle_bytes};
    if (log != nullptr) {
        *log << "  map       " << spec << "\n";
    }
    return cuda::encode(spec);
}

WeightParams weight_params(const GemmPlan& plan, const GemmProblem& problem, std::ostream* log) {
    using namespace prepacked;
    MatrixView codes = view_of(problem.b.values);
    codes.row_stride *= kSlabRows;
    const int matrices = codes.group_stride == 0 ? 1 : plan.request.groups;
    const int box_slabs = plan.choice.tiling.slabs() / (plan.config.epilogue.gate == Gate::kSwiglu ? 2 : 1);
    const i64 slabs = problem.n / kSlabRows;
    return {
        .codes = map_of(
            codes, {DType::kInt32, codes.row_stride / 4, slabs, matrices, prepacked::kBlockBytes / 4, box_slabs}, log),
        .scales = map_of(view_of(problem.b.scales),
                         {DType::kUInt8, scale_bytes(problem.k), slabs, matrices, kRecordBytes, box_slabs}, log),
        .policy = plan.b_policy,
        .group_step = matrices > 1 ? 1 : 0};
}

void bind_slots(const GemmPlan& plan, const GemmProblem& problem, const Prologue& prologue, launch::Binding& binding) {
    const launch::Request& request = plan.request;
    binding.add(SlotParams{.b = weight_params(plan, problem, binding.log),
                           .slots = *problem.groups.slots,
                           .source = view_of(prologue.source),
                           .d = view_of(problem.d),
                           .gate = prologue.gate.value_or(GateFunction{}),
                           .layout = plan.slot_layout,
                           .m = request.m,
                           .n = request.n,
                           .k = request.k,
                           .experts = request.groups,
                           .split = plan.choice.split_k,
                           .ue8m0 = prologue.ue8m0,
                           .constant_routing = request.constant_layout && request.constant_weights,
                           .pdl_trigger = plan.pdl_trigger,
                           .watchdog_ms = plan.watchdog_ms});
}

}  // namespace

void bind(const GemmPlan& plan, const GemmProblem& problem, launch::Binding& binding) {
    if (problem.prologue) {
        bind_slots(plan, problem, *problem.prologue, binding);
        return;
    }
    const launch::Request& request = plan.request;
    const Tiling& tiling = plan.choice.tiling;
    const generic::Input a = generic::bind(plan.preparation, request, plan.pdl_trigger, problem, binding).a;
    const MatrixView values = generic::grouped_view(a.values, a.matrices);
    const int matrices = values.group_stride == 0 ? 1 : a.matrices;
    GemmParams& gemm = binding.add(GemmParams{.b = weight_params(plan, problem, binding.log),
                                              .a_scales = generic::scale_view(problem.a, a.matrices),
                                              .a_scale_columns = ceil_div(request.k, plan.config.a_block),
                                              .a_scale_words = request.a.has_packed_scales(),
                                              .a_group_step = matrices > 1 ? 1 : 0,
                                              .schedule = plan.schedule,
                                              .group_layout = problem.groups.layout,
                                              .layout = plan.layout,
                                              .output = generic::output_params(problem),
                                              .prefetch_blocks = plan.prefetch_blocks,
                                              .constant_weights = request.constant_weights,
                                              .constant_layout = request.constant_layout,
                                              .pdl_trigger = plan.pdl_trigger,
                                              .watchdog_ms = plan.watchdog_ms});
    if (plan.config.schedule == Schedule::kDense) {
        gemm.first_wave = FirstWave::of(plan.schedule);
    }
    if (const auto& swiglu = problem.epilogue.swiglu) {
        gemm.gate = {view_of(swiglu->d_scales), swiglu->row_weights, swiglu->function, swiglu->ue8m0};
    }
    // A dense GEMM may have only whole tiles and a last one. TMA takes longer to fill a row past the edge than to load
    // one.
    const int last_index = tiling.width_index(std::min(request.m, plan.schedule.tile_m));
    for (int index = 0; index <= last_index; ++index) {
        if (request.grouping != Grouping::kNone || plan.schedule.splits_tail || tiling.paired_ctas() > 1 ||
            index == last_index || index == tiling.width_index(request.m % plan.schedule.tile_m)) {
            const int box_rows = std::min((index + 1) * tiling.width_step(), request.m);
            gemm.a[index] =
                map_of(values, {DType::kE4M3, request.k, request.m, matrices, kScaleBlock, box_rows, kScaleBlock},
                       binding.log);
        }
    }
}

}  // namespace gemmsmith::sm90::packed
