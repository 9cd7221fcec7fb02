// Lets bench/fit.py and bench/fit_packed.py evaluate the planner's own cost models under other constants.
#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/tuple.h>
#include <tvm/ffi/string.h>

#include <algorithm>
#include <vector>

#include "api/python/export.h"
#include "backends/sm90/correction.h"
#include "backends/sm90/cost_constants.h"
#include "backends/sm90/packed/cost_constants.h"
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

struct PackedSample {
    sm90::packed::GemmPlan plan;
    Gpu gpu;
};

thread_local std::vector<Sample> samples;
thread_local std::vector<PackedSample> packed_samples;

template <const auto& kConstants>
tvm::ffi::Array<Constant> named_constants() {
    tvm::ffi::Array<Constant> values;
    auto constants = kConstants;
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

bool add_packed_cost_sample(const std::string& gpu_name, const std::string& request_fields,
                            const std::string& choice_fields) {
    const Gpu gpu = launch::known_gpu(gpu_name);
    launch::Request request;
    launch::read_fields(request_fields, request);
    if (!request.b.is_prepacked()) {  // it was unpacked, to be widened to BF16
        return false;
    }
    sm90::packed::Choice choice;
    launch::read_fields(choice_fields, choice.tiling, choice);
    const auto plan = has_tiling(choice.tiling, request) ? plan_with(choice, request, gpu) : std::nullopt;
    if (plan) {
        packed_samples.push_back({*plan, gpu});
    }
    return plan.has_value();
}

template <typename Constants>
Constants constants_from(const tvm::ffi::Array<double>& values) {
    Constants constants{};
    std::int64_t index = 0;
    constants.apply_to_fields([&](auto&... fields) { ((fields = values[index++]), ...); });
    return constants;
}

// The samples' results come in the order in which the samples were added.
double* results_in(DLTensor* results, std::int64_t count) {
    if (results->ndim != 1 || results->shape[0] != count || results->dtype.bits != 64) {
        fail(ErrorKind::kInvalidArgument, "the cost samples' results must be ", count, " float64 values.");
    }
    return static_cast<double*>(results->data);
}

void estimate_cost_samples(const tvm::ffi::Array<double>& values, DLTensor* times) {
    const auto constants = constants_from<sm90::CostConstants>(values);
    double* time = results_in(times, std::ssize(samples));
    for (const auto& [plan, gpu, work] : samples) {
        *time++ = sm90::uncorrected_estimate(plan, gpu, work, constants).total();
    }
}

void estimate_packed_cost_samples(const tvm::ffi::Array<double>& values, DLTensor* times) {
    const auto constants = constants_from<sm90::packed::CostConstants>(values);
    double* time = results_in(times, std::ssize(packed_samples));
    for (const auto& [plan, gpu] : packed_samples) {
        *time++ = persistent_estimate(plan, gpu, constants).total();
    }
}

void describe_cost_samples(const tvm::ffi::Array<double>& values, DLTensor* features) {
    const auto constants = constants_from<sm90::CostConstants>(values);
    double* feature = results_in(features, std::ssize(samples) * sm90::kFeatureCount);
    for (const auto& [plan, gpu, work] : samples) {
        const launch::Estimate parts = sm90::uncorrected_estimate(plan, gpu, work, constants);
        feature = std::ranges::copy(sm90::features_of(plan, gpu, work, parts), feature).out;
    }
}

// As the planner in this build estimates them.
void planned_cost_samples(DLTensor* times) {
    std::ranges::transform(samples, results_in(times, std::ssize(samples)),
                           [](const Sample& sample) { return sample.plan.estimated_us; });
}

tvm::ffi::Tuple<int, int, double> correction_shape() {
    return tvm::ffi::Tuple<int, int, double>(sm90::kFeatureCount, sm90::kUnitCount, sm90::kMostCorrection);
}

}  // namespace

GEMMSMITH_EXPORT(cost_constants, named_constants<sm90::kFittedConstants>)
GEMMSMITH_EXPORT(add_cost_sample, add_cost_sample)
GEMMSMITH_EXPORT(estimate_cost_samples, estimate_cost_samples)
GEMMSMITH_EXPORT(describe_cost_samples, describe_cost_samples)
GEMMSMITH_EXPORT(planned_cost_samples, planned_cost_samples)
GEMMSMITH_EXPORT(correction_shape, correction_shape)
GEMMSMITH_EXPORT(packed_cost_constants, named_constants<sm90::packed::kFittedConstants>)
GEMMSMITH_EXPORT(add_packed_cost_sample, add_packed_cost_sample)
GEMMSMITH_EXPORT(estimate_packed_cost_samples, estimate_packed_cost_samples)

}  // namespace gemmsmith::python
