// Lets bench/fit.py evaluate the planner's own cost model under other constants.
#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/tuple.h>
#include <tvm/ffi/string.h>

#include <algorithm>
#include <vector>

#include "api/python/export.h"
#include "plan/cost_model.h"
#include "plan/known_gpus.h"
#include "plan/plan_text.h"

namespace gemmsmith::python {
namespace {

using tvm::ffi::String;
using Constant = tvm::ffi::Tuple<String, double>;

struct Sample {
    plan::Plan plan;
    Gpu gpu;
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
        samples.push_back({*found, gpu});
    }
    return found != plans.end();
}

// Writes one float64 for each sample, in the order in which they were added.
void estimate_cost_samples(const tvm::ffi::Array<double>& values, DLTensor* times) {
    if (times->ndim != 1 || times->shape[0] != std::ssize(samples) || times->dtype.bits != 64) {
        fail(ErrorKind::kInvalidArgument, "estimate_cost_samples: times must be ", samples.size(), " float64 values.");
    }
    plan::CostConstants constants{};
    for (std::size_t i = 0; i < plan::kConstantNames.size(); ++i) {
        constants.*plan::kConstantNames.at(i).member = values[static_cast<std::int64_t>(i)];
    }
    auto* time = static_cast<double*>(times->data);
    for (const Sample& sample : samples) {
        *time++ = plan::estimate(sample.plan, sample.gpu, constants).total();
    }
}

}  // namespace

GEMMSMITH_EXPORT(cost_constants, cost_constants)
GEMMSMITH_EXPORT(add_cost_sample, add_cost_sample)
GEMMSMITH_EXPORT(estimate_cost_samples, estimate_cost_samples)

}  // namespace gemmsmith::python
