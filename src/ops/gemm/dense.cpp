#include "dispatch/run.h"
#include "ops/args/gemm_parts.h"
#include "ops/args/packed_block.h"
#include "ops/gemm/gemm.h"

namespace gemmsmith::ops {

std::optional<GemmProblem> describe(const DenseCall& call, const GemmArguments& arguments) {
    return checked_product(checked_tensors(call, arguments, {.a = 2, .b = 2, .d = 2}), arguments);
}

void gemm(const DenseCall& call, const GemmArguments& arguments, const CallContext& context) {
    if (const auto problem = describe(call, arguments)) {
        require_words_show_default(call.name, arguments, problem->k, context);
        run(*problem, context);
    }
}

}  // namespace gemmsmith::ops
