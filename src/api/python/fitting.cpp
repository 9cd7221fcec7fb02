// Lets bench/fit.py evaluate the planner's own cost model under other constants.
#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/map.h>
#include <tvm/ffi/string.h>

#include <vector>

#include "api/python/export.h"
#include "plan/cost_model.h"
#include "plan/known_gpus.h"
#include "plan/plan_text.h"

namespace gemmsmith::python {
namespace {

using tvm::ffi::String;
using Constants = tvm::ffi::Map<String, double>;

struct Sample {
    plan::Plan plan;
    Gpu gpu;
};

thread_local std::vector<Sample> samples;

Constants cost_constants() {
    Constants values;
    for (const auto& [name, member] : plan::kConstantNames) {
        values.Set(std::string(name), plan::fitted_constants().*member);
    }
    return values;
}

void add_cost_sample(const String& gpu_name, const String& request, const String& fields) {
    const Gpu gpu = plan::known_gpu(std::string(gpu_name));
    samples.push_back(
        {plan::plan_from_fields(std::string(fields), plan::request_from_fields(std::string(request)), gpu), gpu});
}

// Writes one float64 for each sample, in the order in which they were added.
void estimate_cost_samples(const Constants& values, DLTensor* times) {
    if (times->ndim != 1 || times->shape[0] != std::ssize(samples) || times->dtype.bits != 64) {
        fail(ErrorKind::kInvalidArgument, "estimate_cost_samples: times must be ", samples.size(), " float64 values.");
    }
    plan::CostConstants constants{};
    for (const auto& [name, member] : plan::kConstantNames) {
        constants.*member = values.at(std::string(name));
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
