// Lets bench/fit.py evaluate the planner's own cost model under other constants.
#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/tuple.h>
#include <tvm/ffi/string.h>

#include <algorithm>
#include <vector>

#include "api/python/export.h"
#include "backends/sm90/correction.h"
#include "backends/sm90/cost_constants.h"
#include "backends/sm90/plan.h"
#include "launch/fields.h"
#include "launch/known_gpus.h"

namespace gemmsmith::python {
namespace {

using tvm::ffi::String;
using Constant = tvm::ffi::Tuple<String, double>;

struct Sample {
    sm90::GemmPlan plan;
    Gpu gpu;
    sm90::Workload work;
};

thread_local std::vector<Sample> samples;

tvm::ffi::Array<Constant> cost_constants() {
    tvm::ffi::Array<Constant> values;
    sm90::CostConstants constants = sm90::kFittedConstants;
    launch::for_each_field(constants,
                           [&](const std::string& name, double value) { values.push_back(Constant(name, value)); });
    return values;
}

// Returns whether the planner offers that plan for the request, and its costs are fitted ones, unlike stream-K's.
bool add_cost_sample(const std::string& gpu_name, const std::string& request_fields, const std::string& choice_fields) {
    const Gpu gpu = launch::known_gpu(gpu_name);
    launch::Request request;
    sm90::Choice choice;
    launch::read_fields(request_fields, request);
    launch::read_fields(choice_fields, choice.tiling, choice);
    const std::optional<sm90::GemmPlan> plan = sm90::plan_with(choice, request, gpu);
    if (!plan || choice.tiling.streams_k || std::ranges::count(sm90::tilings_for(plan->config), choice.tiling) == 0) {
        return false;
    }
    samples.push_back({*plan, gpu, sm90::workload_of(*plan, gpu)});
    return true;
}

sm90::CostConstants constants_from(const tvm::ffi::Array<double>& values) {
    sm90::CostConstants constants{};
    std::int64_t index = 0;
    constants.apply_to_fields([&](auto&... fields) { ((fields = values[index++]), ...); });
    return constants;
}

// Room for `each` values of every sample, in the order in which those were added.
double* results_in(DLTensor* results, int each) {
    const std::int64_t count = std::ssize(samples) * each;
    if (results->ndim != 1 || results->shape[0] != count || results->dtype.bits != 64) {
        fail(ErrorKind::kInvalidArgument, "the cost samples' results must be ", count, " float64 values.");
    }
    return static_cast<double*>(results->data);
}

void estimate_cost_samples(const tvm::ffi::Array<double>& values, DLTensor* times) {
    const sm90::CostConstants constants = constants_from(values);
    double* time = results_in(times, 1);
    for (const auto& [plan, gpu, work] : samples) {
        *time++ = sm90::uncorrected_estimate(plan, gpu, work, constants).total();
    }
}

void describe_cost_samples(const tvm::ffi::Array<double>& values, DLTensor* features) {
    const sm90::CostConstants constants = constants_from(values);
    double* feature = results_in(features, sm90::kFeatureCount);
    for (const auto& [plan, gpu, work] : samples) {
        const launch::Estimate parts = sm90::uncorrected_estimate(plan, gpu, work, constants);
        feature = std::ranges::copy(sm90::features_of(plan, gpu, work, parts), feature).out;
    }
}

// As the planner in this build estimates them.
void planned_cost_samples(DLTensor* times) {
    std::ranges::transform(samples, results_in(times, 1),
                           [](const Sample& sample) { return sample.plan.estimated_us; });
}

tvm::ffi::Tuple<int, int, double> correction_shape() {
    return tvm::ffi::Tuple<int, int, double>(sm90::kFeatureCount, sm90::kUnitCount, sm90::kMostCorrection);
}

}  // namespace

GEMMSMITH_EXPORT(cost_constants, cost_constants)
GEMMSMITH_EXPORT(add_cost_sample, add_cost_sample)
GEMMSMITH_EXPORT(estimate_cost_samples, estimate_cost_samples)
GEMMSMITH_EXPORT(describe_cost_samples, describe_cost_samples)
GEMMSMITH_EXPORT(planned_cost_samples, planned_cost_samples)
GEMMSMITH_EXPORT(correction_shape, correction_shape)

}  // namespace gemmsmith::python
