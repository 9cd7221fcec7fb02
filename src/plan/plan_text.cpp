#include "plan/plan_text.h"

#include <map>
#include <ostream>

#include "core/error.h"

namespace gemmsmith::plan {
namespace {

template <typename AnyChoice, typename Visit>
void for_each_choice_field(AnyChoice& choice, const Visit& visit) {
    visit("family", choice.tiling.family);
    visit("warpgroups", choice.tiling.warpgroups);
    visit("left_parts", choice.tiling.left_parts);
    visit("right_parts", choice.tiling.right_parts);
    visit("width", choice.tiling.width);
    visit("partials", choice.tiling.partials);
    visit("unroll", choice.tiling.unroll);
    visit("left_in_registers", choice.tiling.left_in_registers);
    visit("defers_store", choice.tiling.defers_store);
    visit("blocks_per_sm", choice.tiling.blocks_per_sm);
    visit("split", choice.split);
    visit("sharing", choice.sharing);
}

template <typename AnyPlan, typename Visit>
void for_each_derived_field(AnyPlan& plan, const Visit& visit) {
    visit("clusters", plan.schedule.clusters);
    visit("band", plan.schedule.band);
    visit("stages", plan.layout.buffering.stages);
    visit("store_buffers", plan.layout.buffering.store_buffers);
    visit("inbox_over_tiles", plan.layout.buffering.inbox_over_tiles);
    visit("prefetch_blocks", plan.head_start.prefetch_blocks);
    visit("prefetch_interval", plan.head_start.prefetch_interval);
    visit("trigger", plan.head_start.trigger);
    visit("extras", plan.head_start.extras);
    visit("a_policy", plan.a_policy);
    visit("b_policy", plan.b_policy);
    visit("d_policy", plan.d_policy);
}

std::map<std::string, std::int64_t> parse(std::string_view fields) {
    std::map<std::string, std::int64_t> values;
    std::istringstream text{std::string(fields)};
    std::string name;
    while (std::getline(text >> std::ws, name, '=')) {
        if (!(text >> values[name])) {
            fail(ErrorKind::kInvalidArgument, "forced plan: field '", name, "' has no value. Write name=integer.");
        }
    }
    return values;
}

void print_repack(std::ostream& out, const char* operand, const std::optional<RepackStep>& step) {
    if (step) {
        out << "  first     " << name_of(step->config) << " copies " << operand << " into aligned rows\n";
    }
}

}  // namespace

std::ostream& operator<<(std::ostream& out, const Request& request) {
    out << request.m << "x" << request.n << "x" << request.k << ", " << request.a << " x " << request.b << " -> "
        << request.d;
    if (request.sm_limit > 0) {
        out << ", at most " << request.sm_limit << " SMs";
    }
    return out;
}

std::string headline_of(const Plan& plan) {
    const ScheduleShape& shape = plan.schedule;
    std::string text = concat(plan.config.tiling.skinny() ? "skinny " : "wide ", shape.tile_m, "x", shape.tile_n);
    if (shape.split > 1) {
        text += concat(", K split ", shape.split, " ways");
    }
    if (shape.sharing != Sharing::kNone) {
        text += shape.sharing == Sharing::kA ? ", pairs share a" : ", pairs share b";
    }
    return text;
}

std::ostream& operator<<(std::ostream& out, const Plan& plan) {
    const ScheduleShape& shape = plan.schedule;
    out << "  plan      " << headline_of(plan) << "\n";
    print_repack(out, "a", plan.repack_a);
    print_repack(out, "b", plan.repack_b);
    return out << "  kernel    " << name_of(plan.config) << "\n"
               << "  tiles     " << ceil_div(shape.m, shape.tile_m) << " x " << ceil_div(shape.n, shape.tile_n)
               << ", up to " << ceil_div(shape.patches, shape.clusters) << " for a block, each "
               << ceil_div(shape.k_blocks, shape.split) << " steps of K through " << plan.layout.buffering.stages
               << " stages\n"
               << "  launch    " << plan.launch << "\n"
               << "  scratch   " << plan.scratch_bytes << " bytes\n";
}

std::string fields_of(const Plan& plan) {
    std::string text;
    const auto print = [&](const char* name, auto value) {
        text += concat(text.empty() ? "" : " ", name, "=", static_cast<std::int64_t>(value));
    };
    const Choice choice{plan.config.tiling, plan.schedule.split, plan.schedule.sharing};
    for_each_choice_field(choice, print);
    for_each_derived_field(plan, print);
    return text;
}

Plan plan_from_fields(std::string_view fields, const Request& request, const Gpu& gpu) {
    std::map<std::string, std::int64_t> values = parse(fields);
    const auto take = [&]<typename Field>(const char* name, Field& field) {
        if (const auto entry = values.extract(name)) {
            field = static_cast<Field>(entry.mapped());
        }
    };
    Choice choice;
    for_each_choice_field(choice, take);
    std::optional<Plan> plan = plan_with(choice, request, gpu);
    if (!plan) {
        fail(ErrorKind::kInvalidArgument, "forced plan: '", fields, "' cannot run ", request, ". Force another.");
    }
    for_each_derived_field(*plan, take);
    if (!values.empty()) {
        fail(ErrorKind::kInvalidArgument, "forced plan: there is no field '", values.begin()->first, "'. Remove it.");
    }
    plan->layout = lay_out(plan->config, plan->layout.buffering, choice.split);
    plan->head_start.preload_blocks = smaller(plan->head_start.preload_blocks, plan->layout.buffering.stages);
    plan->launch.blocks = plan->schedule.clusters * plan->schedule.cluster_size();
    plan->launch.shared_bytes = plan->layout.bytes;
    if (choice.split > 1 && plan->schedule.clusters != static_cast<int>(plan->schedule.patches)) {
        fail(ErrorKind::kInvalidArgument, "forced plan: '", fields, "' splits K, which needs a cluster for each tile.");
    }
    if (plan->layout.bytes > gpu.shared_bytes_per_block) {
        fail(ErrorKind::kInvalidArgument, "forced plan: '", fields, "' needs ", plan->layout.bytes,
             " bytes of shared memory. Use fewer stages.");
    }
    return *plan;
}

}  // namespace gemmsmith::plan
