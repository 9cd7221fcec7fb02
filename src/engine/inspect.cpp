#include "engine/inspect.h"

#include <algorithm>
#include <iomanip>

#include "core/error.h"
#include "cuda/device.h"
#include "engine/gpu_state.h"
#include "plan/catalogue.h"
#include "plan/known_gpus.h"
#include "plan/plan_text.h"

namespace gemmsmith::engine {
namespace {

Gpu gpu_named(std::string_view name) {
    if (!name.empty() || cuda::device_count() == 0) {
        return plan::known_gpu(name.empty() ? "h100" : name);
    }
    const int device = cuda::current_device();
    const cuda::DeviceScope scope(device);
    return measured_gpu(device);
}

GemmProblem packed_problem(std::int64_t m, std::int64_t n, std::int64_t k) {
    if (m < 1 || n < 1 || k < 0 || std::max({m, n, k}) > kMaxExtent || m > kMaxOutputElements / n) {
        fail(ErrorKind::kInvalidArgument, "explain: the shape is ", m, "x", n, "x", k,
             ". M and N must be positive, "
             "each size at most ",
             kMaxExtent, ", and M * N at most ", kMaxOutputElements, ".");
    }
    const Matrix values{.dtype = DType::kE4M3, .row_stride = k, .column_stride = 1};
    return {.m = m,
            .n = n,
            .k = k,
            .a = {values},
            .b = {values},
            .d = {.dtype = DType::kBF16, .row_stride = n, .column_stride = 1}};
}

}  // namespace

std::string explain(std::int64_t m, std::int64_t n, std::int64_t k, std::string_view gpu_name) {
    const plan::Request request = plan::request_for(packed_problem(m, n, k));
    const Gpu gpu = gpu_named(gpu_name);
    const std::vector<plan::Plan> plans = plan::ranked_plans(request, gpu);
    std::ostringstream text;
    text << request << " on " << gpu.name << "\n" << plans.front() << std::fixed << std::setprecision(1);
    for (std::size_t i = 0; i < std::min<std::size_t>(plans.size(), 6); ++i) {
        text << "  " << plan::headline_of(plans[i]) << " " << plans[i].estimated_us << "\n";
    }
    return text.str();
}

std::vector<jit::KernelSource> kernel_sources(Catalogue catalogue, std::string_view target) {
    require_kernels_for(target);
    std::vector<jit::KernelSource> sources;
    for (const plan::Kernel& kernel :
         catalogue == Catalogue::kServing ? plan::serving_catalogue() : plan::whole_catalogue()) {
        sources.push_back(plan::source_of(kernel));
    }
    return sources;
}

}  // namespace gemmsmith::engine
