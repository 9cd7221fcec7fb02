// How the sweeps in bench/, the catalogue's tests and the drop-in steer this thread's GPU calls. It is not public.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/error.h"
#include "core/settings.h"
#include "jit/jit.h"
#include "launch/request.h"

namespace gemmsmith::launch {

struct Tuning {
    std::string forced;  // the fields of a plan (Summary::fields) to run in place of the planner's
    bool lists = false;  // a call launches nothing, and each of its GEMMs appends its candidates, the fastest first
    std::string kernel_name;  // an identifier that the GEMM kernel gets in place of its own, for profilers
    // For layers, whose GEMMs differ. Each key is a text, and selects the GEMMs whose request, as logged, contains it.
    std::map<std::string, std::string> amendments;  // fields that override those of the plan
    std::map<std::string, bool> fusions;            // whether to fuse wherever that is possible, or nowhere

    [[nodiscard]] bool steers_plans() const { return !forced.empty() || !amendments.empty(); }

    [[nodiscard]] std::optional<bool> fusion_of(const Request& request) const {
        std::optional<bool> all;  // a GEMM may have two fusions
        for (const auto& [where, fuses] : fusions) {
            if (concat(request).find(where) != std::string::npos) {
                all = all.value_or(true) && fuses;
            }
        }
        return all;
    }

    struct Candidate {
        std::string request;
        std::string fields;
        jit::KernelSource kernel;
        double estimated_us;
    };
    std::vector<Candidate> candidates;
};

inline Tuning& thread_tuning() {
    thread_local Tuning tuning;
    return tuning;
}

// Whether this thread's GPU calls only compile kernels or list plans. Their tensors may then hold anything.
inline bool launches_nothing() {
    return settings.compiles_only || thread_tuning().lists;
}

}  // namespace gemmsmith::launch
