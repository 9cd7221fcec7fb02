// A backend is a family of GEMM and indexer kernels with its planner. src/dispatch/backends.h lists them all, and
// gives each problem to the first that runs on the GPU and supports it.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "core/gpu.h"
#include "core/problems/indexer.h"
#include "cuda/instruction_set.h"
#include "launch/launch.h"
#include "launch/plan.h"
#include "launch/planning.h"

namespace gemmsmith {

// Which of its kernels a backend should list.
struct Catalogue {
    cuda::InstructionSet instructions;
    bool serving_only = false;  // only those that `warmup` compiles
    bool is_fallback = false;   // it gets only the problems that a faster backend for this GPU does not support
};

// It has no state, and all but `bind` and `run` work without a GPU.
class Backend {
public:
    [[nodiscard]] virtual bool runs_on(const cuda::InstructionSet& instructions) const = 0;
    [[nodiscard]] virtual std::string name(const cuda::InstructionSet& instructions) const = 0;
    [[nodiscard]] virtual std::vector<jit::KernelSource> kernels(const Catalogue& catalogue) const = 0;

    // The GEMM's operands have been through backends/generic/conversions.h.
    [[nodiscard]] virtual bool supports(const GemmProblem& problem) const = 0;
    // Every way to run the request, the fastest by the cost model first. There is at least one, unless the request has
    // a prologue.
    [[nodiscard]] virtual std::vector<launch::Choice> choices(const launch::Request& request, const Gpu& gpu) const = 0;
    [[nodiscard]] virtual launch::Plan plan(const launch::Choice& choice, const launch::Request& request,
                                            const Gpu& gpu) const = 0;
    // From a Summary's `fields`, for the tuning tools. Throws Error if that plan cannot run the request.
    [[nodiscard]] virtual launch::Plan forced_plan(std::string_view fields, const launch::Request& request,
                                                   const Gpu& gpu) const = 0;
    [[nodiscard]] virtual launch::Summary summary(const launch::Plan& plan, const Gpu& gpu) const = 0;
    // Adds the parameters of the launches that this backend put into the plan.
    virtual void bind(const launch::Plan& plan, const GemmProblem& problem, launch::Binding& binding) const = 0;
    // For a supported request with a prologue or a gated epilogue: whether it has a plan, and that beats a plain GEMM
    // with a small kernel before or after it.
    [[nodiscard]] virtual bool gains_by_fusing(const launch::Request& /*request*/, const Gpu& /*gpu*/) const {
        return true;
    }

    [[nodiscard]] virtual bool supports(const IndexerProblem& problem) const = 0;
    virtual void run(const IndexerProblem& problem, const launch::GpuCall& call) const = 0;

protected:
    ~Backend() = default;
};

}  // namespace gemmsmith
