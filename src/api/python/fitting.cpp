// Lets bench/fit.py evaluate the planner's own cost model under other constants.
#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/tuple.h>
#include <tvm/ffi/string.h>

#include <algorithm>
#include <vector>

#include "api/python/export.h"
#include "backends/sm90/correction.h"
#include "backends/sm90/cost_model.h"
#include "backends/sm90/plan_text.h"
#include "launch/known_gpus.h"

namespace gemmsmith::python {
namespace {

using tvm::ffi::String;
using Constant = tvm::ffi::Tuple<String, double>;

struct Sample {
    plan::Plan plan;
    Gpu gpu;
    plan::Workload work;
};

thread_local std::vector<Sample> samples;

tvm::ffi::Array<Constant> cost_constants() {
    tvm::ffi::Array<Constant> values;
    for (const auto& [name, member] : plan::kConstantNames) {
        values.push_back(Constant(String(std::string(name)), plan::fitted_constants().*member));
    }
    return values;
}

// Returns whether the planner offers that plan for the request.
bool add_cost_sample(const String& gpu_name, const String& request, const String& fields) {
    const Gpu gpu = plan::known_gpu(std::string(gpu_name));
    const plan::Choice choice = plan::choice_from_fields(std::string(fields));
    const std::vector<plan::Plan> plans = plan::ranked_plans(plan::request_from_fields(std::string(request)), gpu);
    const auto found = std::ranges::find(plans, choice, &plan::Plan::choice);
    if (found != plans.end()) {
        samples.push_back({*found, gpu, plan::workload_of(*found, gpu)});
    }
    return found != plans.end();
}

plan::CostConstants constants_from(const tvm::ffi::Array<double>& values) {
    plan::CostConstants constants{};
    for (std::size_t i = 0; i < plan::kConstantNames.size(); ++i) {
        constants.*plan::kConstantNames.at(i).member = values[static_cast<std::int64_t>(i)];
    }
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
    const plan::CostConstants constants = constants_from(values);
    double* time = results_in(times, 1);
    for (const auto& [plan, gpu, work] : samples) {
        *time++ = plan::uncorrected_estimate(plan, gpu, work, constants).total();
    }
}

void describe_cost_samples(const tvm::ffi::Array<double>& values, DLTensor* features) {
    const plan::CostConstants constants = constants_from(values);
    double* feature = results_in(features, plan::kFeatureCount);
    for (const auto& [plan, gpu, work] : samples) {
        const plan::Estimate parts = plan::uncorrected_estimate(plan, gpu, work, constants);
        feature = std::ranges::copy(plan::features_of(plan, gpu, work, parts), feature).out;
    }
}

// As the planner in this build estimates them.
void planned_cost_samples(DLTensor* times) {
    std::ranges::transform(samples, results_in(times, 1),
                           [](const Sample& sample) { return sample.plan.estimated_us; });
}

tvm::ffi::Tuple<int, int, double> correction_shape() {
    return tvm::ffi::Tuple<int, int, double>(plan::kFeatureCount, plan::kUnitCount, plan::kMostCorrection);
}

}  // namespace

GEMMSMITH_EXPORT(cost_constants, cost_constants)
GEMMSMITH_EXPORT(add_cost_sample, add_cost_sample)
GEMMSMITH_EXPORT(estimate_cost_samples, estimate_cost_samples)
GEMMSMITH_EXPORT(describe_cost_samples, describe_cost_samples)
GEMMSMITH_EXPORT(planned_cost_samples, planned_cost_samples)
GEMMSMITH_EXPORT(correction_shape, correction_shape)

}  // namespace gemmsmith::python
