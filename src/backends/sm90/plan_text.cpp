#include "backends/sm90/plan_text.h"

#include <array>
#include <ostream>

#include "backends/portable/plan.h"
#include "core/error.h"
#include "launch/fields.h"

namespace gemmsmith::plan {
namespace {

template <typename AnyRequest, typename Visit>
void for_each_request_field(AnyRequest& request, Visit& visit) {
    visit("m", request.m);
    visit("n", request.n);
    visit("k", request.k);
    visit("a", request.a);
    visit("b", request.b);
    visit("d", request.d);
    visit("a_access", request.a_access);
    visit("b_access", request.b_access);
    visit("store", request.store);
    visit("b_row_scales", request.b_row_scales);
    visit("a_scale_k", request.a_scale_k);
    visit("b_scale_k", request.b_scale_k);
    visit("b_packed_scales", request.b_packed_scales);
    visit("has_gaps", request.has_gaps);
    visit("grouping", request.grouping);
    visit("groups", request.groups);
    visit("alignment", request.alignment);
    visit("expected_rows", request.expected_rows);
    visit("sm_limit", request.sm_limit);
}

template <typename AnyChoice, typename Visit>
void for_each_choice_field(AnyChoice& choice, Visit& visit) {
    visit("family", choice.tiling.family);
    visit("warpgroups", choice.tiling.warpgroups);
    visit("left_parts", choice.tiling.left_parts);
    visit("right_parts", choice.tiling.right_parts);
    visit("width", choice.tiling.width);
    visit("partials", choice.tiling.partials);
    visit("unroll", choice.tiling.unroll);
    visit("overlaps_epilogue", choice.tiling.overlaps_epilogue);
    visit("max_ctas_per_sm", choice.tiling.max_ctas_per_sm);
    visit("rotated", choice.tiling.rotated);
    visit("dequant_warpgroups", choice.tiling.dequant_warpgroups);
    visit("ctas_per_sm", choice.ctas_per_sm);
    visit("split_k", choice.split_k);
    visit("multicast", choice.multicast);
}

template <typename AnyPlan, typename Visit>
void for_each_derived_field(AnyPlan& plan, Visit& visit) {
    visit("wave_rotation", plan.schedule.wave_rotation);
    visit("splits_tail", plan.schedule.splits_tail);
    visit("raster_group", plan.schedule.raster_group);
    visit("stages", plan.layout.buffering.stages);
    visit("store_buffers", plan.layout.buffering.store_buffers);
    visit("reduction_aliases_tiles", plan.layout.buffering.reduction_aliases_tiles);
    visit("prefetch_blocks", plan.prefetch_blocks);
    visit("pdl_trigger_late", plan.pdl_trigger_late);
    visit("clears_padding_last", plan.clears_padding_last);
    visit("prefetch_rows", plan.prefetch_rows);
    visit("b_policy", plan.b_policy);
    visit("d_policy", plan.d_policy);
}

template <typename AnyChoice, typename Visit>
void for_each_portable_field(AnyChoice& choice, Visit& visit) {
    visit("tile_m", choice.tiling.m);
    visit("tile_n", choice.tiling.n);
    visit("warps_m", choice.tiling.warps_m);
    visit("warps_n", choice.tiling.warps_n);
    visit("slices", choice.tiling.slices);
    visit("max_ctas_per_sm", choice.tiling.max_ctas_per_sm);
    visit("ctas_per_sm", choice.ctas_per_sm);
    visit("stages", choice.stages);
}

void print_repack(std::ostream& out, const char* operand, const std::optional<RepackStep>& step) {
    if (step) {
        out << "  first     " << name_of(step->config) << " copies " << operand << " into aligned rows\n";
    }
}

std::ostream& print_plan(std::ostream& out, const auto& plan, int split_k, int stages) {
    const ScheduleShape& shape = plan.schedule;
    out << "  plan      " << headline_of(plan) << "\n";
    print_repack(out, "a", plan.repack_a);
    print_repack(out, "b", plan.repack_b);
    out << "  kernel    " << name_of(plan.config) << "\n";
    if (shape.grouping == Grouping::kNone) {
        out << "  tiles     " << ceil_div(shape.m, shape.tile_m) << " x " << ceil_div(shape.n, shape.tile_n)
            << ", up to " << ceil_div(shape.cluster_tiles, shape.clusters) << " for a block, each "
            << ceil_div(shape.k_blocks, split_k) << " steps of K\n";
    }
    if (shape.splits_tail) {
        out << "  last      a round that fills at most half the blocks has its tiles halved\n";
    }
    return out << "  stages    " << stages << "\n"
               << "  launch    " << plan.launch << "\n"
               << "  scratch   " << plan.workspace_bytes << " bytes\n";
}

[[noreturn]] void refuse_fields(std::string_view fields, const Request& request) {
    fail(ErrorKind::kInvalidArgument, "forced plan: '", fields, "' cannot run ", request, ". Force another.");
}

}  // namespace

std::ostream& operator<<(std::ostream& out, const Request& request) {
    out << request.m << "x" << request.n << "x" << request.k << ", " << request.a << " x " << request.b << " -> "
        << request.d;
    if (request.grouping != Grouping::kNone) {
        constexpr std::array kNames = {
            "",         "contiguous groups",  "psum groups",    "masked groups", "K-groups", "psum K-groups",
            "products", "symmetric products", "summed products"};
        out << ", " << request.groups << " " << kNames.at(static_cast<std::size_t>(request.grouping));
    }
    if (request.expected_rows > 0) {
        out << " of about " << request.expected_rows << " rows";
    }
    if (request.sm_limit > 0) {
        out << ", at most " << request.sm_limit << " SMs";
    }
    return out;
}

std::string headline_of(const Plan& plan) {
    const ScheduleShape& shape = plan.schedule;
    std::string text = concat(plan.config.tiling.swap_ab() ? "skinny " : "wide ", shape.tile_m, "x", shape.tile_n);
    if (shape.split_k > 1) {
        text += concat(", K split ", shape.split_k, " ways");
    }
    constexpr std::array kMulticast = {"", ", pairs share a", ", pairs share b", ", pairs share a or b"};
    return text + kMulticast.at(static_cast<std::size_t>(shape.multicast));
}

std::string headline_of(const PortablePlan& plan) {
    const PortableTiling& tiling = plan.config.tiling;
    return concat("portable ", tiling.m, "x", tiling.n,
                  tiling.slices > 1 ? concat(", K split ", tiling.slices, " ways") : "");
}

std::ostream& operator<<(std::ostream& out, const Plan& plan) {
    return print_plan(out, plan, plan.schedule.split_k, plan.layout.buffering.stages);
}

std::ostream& operator<<(std::ostream& out, const PortablePlan& plan) {
    return print_plan(out, plan, plan.config.tiling.slices, plan.choice.stages);
}

std::string fields_of(const Request& request) {
    FieldWriter writer;
    for_each_request_field(request, writer);
    return writer.text;
}

Request request_from_fields(std::string_view fields) {
    FieldReader reader(fields);
    Request request;
    for_each_request_field(request, reader);
    reader.require_all_read();
    return request;
}

std::string fields_of(const Choice& choice) {
    FieldWriter writer;
    for_each_choice_field(choice, writer);
    return writer.text;
}

Choice choice_from_fields(std::string_view fields) {
    FieldReader reader(fields);
    Choice choice;
    for_each_choice_field(choice, reader);
    reader.require_all_read();
    return choice;
}

Plan plan_from_fields(std::string_view fields, const Request& request, const Gpu& gpu) {
    FieldReader reader(fields);
    Choice choice;
    for_each_choice_field(choice, reader);
    std::optional<Plan> plan = plan_with(choice, request, gpu);
    if (!plan) {
        refuse_fields(fields, request);
    }
    for_each_derived_field(*plan, reader);
    reader.require_all_read();
    const ScheduleShape& shape = plan->schedule;
    if (plan->layout.buffering.store_buffers < plan->config.least_store_buffers() || shape.wave_rotation < 0 ||
        shape.wave_rotation > shape.clusters || (shape.splits_tail && !plan->config.can_split_tail())) {
        refuse_fields(fields, request);
    }
    plan->layout = lay_out(plan->config, plan->layout.buffering, choice.split_k);
    plan->preload_blocks = smaller(plan->preload_blocks, plan->layout.buffering.stages);
    plan->launch.shared_bytes = plan->layout.bytes;
    if (plan->layout.bytes > gpu.shared_bytes_per_cta) {
        fail(ErrorKind::kInvalidArgument, "forced plan: '", fields, "' needs ", plan->layout.bytes,
             " bytes of shared memory. Use fewer stages.");
    }
    return *plan;
}

std::string fields_of(const PortableChoice& choice) {
    FieldWriter writer;
    for_each_portable_field(choice, writer);
    return writer.text;
}

PortablePlan portable_plan_from_fields(std::string_view fields, const Request& request, const Gpu& gpu) {
    FieldReader reader(fields);
    PortableChoice choice;
    for_each_portable_field(choice, reader);
    reader.require_all_read();
    const std::optional<PortablePlan> plan = plan_with(choice, request, gpu);
    if (!plan) {
        refuse_fields(fields, request);
    }
    return *plan;
}

}  // namespace gemmsmith::plan
