// How the sweeps in bench/, the catalogue's tests and the drop-in steer this thread's GPU calls. It is not public.
#pragma once

#include <string>
#include <vector>

namespace gemmsmith::engine {

struct Tuning {
    std::string forced;       // the fields of a plan (backends/sm90/plan_text.h) to run in place of the planner's
    bool lists = false;       // a call launches nothing, and leaves its candidates here, the planner's choice first
    std::string kernel_name;  // an identifier that a product's kernel gets in place of its own, for profilers

    struct Candidate {
        std::string request;
        std::string fields;
        std::string kernel_name;
        std::string kernel_source;
        double estimated_us;
    };
    std::vector<Candidate> candidates;
};

Tuning& thread_tuning();

}  // namespace gemmsmith::engine
