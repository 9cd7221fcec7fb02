// What the backends' planners share: the persistent grid, the form of an estimate, and the ranking.
#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/gpu.h"
#include "cuda/kernel.h"
#include "kernels/common/schedule/schedule.h"
#include "launch/plan.h"

namespace gemmsmith::launch {

// How many clusters of `size` CTAs may run at once.
int resident_clusters(int size, int ctas_per_sm, const Request& request, const Gpu& gpu);

// For a small kernel that loops over its work. More than `useful_ctas` would find none.
cuda::LaunchShape looping_shape(std::int64_t useful_ctas, int threads, int ctas_per_sm, const Request& request,
                                const Gpu& gpu);

// Completes a schedule that has only its tile, split-K and multicast: how many clusters are launched, and the order in
// which they take the tiles. Nothing if the clusters do not fit.
std::optional<ScheduleShape> schedule_for(ScheduleShape shape, int ctas_per_sm, const Request& request, const Gpu& gpu);

// Limits that are nearly equal get in each other's way, so this is a little more than the maximum.
double smooth_max(std::initializer_list<double> values);

// A kernel's time in microseconds is `fixed`, plus a smooth maximum of the rest. Each of those is the time that the
// kernel would take if nothing else limited it.
struct Estimate {
    double fixed;
    double sm;
    double latency;
    double memory;
    double l2;
    double power;

    [[nodiscard]] double total() const { return fixed + smooth_max({sm, latency, memory, l2, power}); }
};

// What `explain`, the log and the tuning tools show of a plan.
struct Summary {
    std::string tile;  // such as "wide 256x128"
    int split_k = 1;
    std::string multicast;  // such as ", pairs share a"
    std::string fields;     // the choice, as `name=value` fields
    ScheduleShape schedule;
    int stages = 0;
    Estimate estimate{};
};

// Puts the fastest of a backend's plans first. The request's tile multiples are ignored if no plan meets them.
template <typename GemmPlan>
void rank(std::vector<GemmPlan>& plans) {
    const auto misses_multiples = [](const GemmPlan& plan) {
        return plan.schedule.tile_m % plan.request.tile_multiple_m != 0 ||
               plan.schedule.tile_n % plan.request.tile_multiple_n != 0;
    };
    if (!std::ranges::all_of(plans, misses_multiples)) {
        std::erase_if(plans, misses_multiples);
    }
    std::ranges::stable_sort(plans, {}, &GemmPlan::estimated_us);
}

template <typename GemmPlan>
std::vector<Choice> choices_of(const std::vector<GemmPlan>& plans) {
    std::vector<Choice> choices;
    choices.reserve(plans.size());
    for (const GemmPlan& plan : plans) {
        choices.emplace_back(plan.choice);
    }
    return choices;
}

// For a forced plan that cannot run the request.
[[noreturn]] void refuse_fields(std::string_view fields, const Request& request);

}  // namespace gemmsmith::launch
