#pragma once

namespace gemmsmith {

// The parameter of a small kernel. `Step` describes the work.
template <typename Step>
struct StepParams {
    Step step;
    bool pdl_trigger;                // lets the next kernel start as soon as this one's PDL wait is over
    bool pdl_trigger_early = false;  // or even before it, for the kernels that can
};

}  // namespace gemmsmith
