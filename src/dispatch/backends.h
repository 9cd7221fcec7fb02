// The table of GPU backends.
#pragma once

#include <array>

#include "backends/portable/backend.h"
#include "backends/sm100/backend.h"
#include "backends/sm90/backend.h"
#include "backends/sm90/packed/backend.h"
#include "launch/certificate.h"

namespace gemmsmith::dispatch {

// In order of preference. A new backend is a folder in src/backends/, one in kernels/, and a row here.
inline const std::array kBackends = {
    &sm90::packed::kBackend,
    &sm90::kBackend,
    &sm100::kBackend,
    &portable::kBackend,
};

// The sm100 backend serves a real GPU only once it has been certified there. Planning for a named one needs no GPU.
inline bool may_serve(const Backend* backend, Device device) {
    return backend != &sm100::kBackend || device.kind == Device::Kind::kCpu || launch::may_use_tcgen05(device.ordinal);
}

// Only one backend knows the prepacked layout. The others get such weights after a conversion.
inline bool supports(const Backend* backend, const GemmProblem& problem) {
    return problem.b.format.is_prepacked() == (backend == &sm90::packed::kBackend) && backend->supports(problem);
}

inline bool supports(const Backend* backend, const IndexerProblem& problem) {
    return backend->supports(problem);
}

// The first backend that runs on the GPU and supports the problem. Only a GEMM with a fusion or with prepacked weights
// can have none.
template <typename Problem>
const Backend* backend_for(const Problem& problem, const cuda::InstructionSet& instructions) {
    for (const Backend* backend : kBackends) {
        if (backend->runs_on(instructions) && supports(backend, problem) && may_serve(backend, problem.device)) {
            return backend;
        }
    }
    return nullptr;
}

}  // namespace gemmsmith::dispatch
