// An einsum of two operands, as a batched GEMM of strided views.
#pragma once

#include <string_view>

#include "ops/gemm/gemm.h"

namespace gemmsmith::ops {

struct EinsumCall : GemmCall {};

inline constexpr EinsumCall kEinsum{{"einsum", Inputs::k16Bit, Suffix::kNT}};
inline constexpr EinsumCall kFp8Einsum{{"fp8_einsum", Inputs::kFP8, Suffix::kNT}};

// Checks the arguments, which have no bias, then runs the GEMM on their device. Bad arguments throw Error before any
// write. Only a call without scales may ask for cuBLASLt.
void einsum(const EinsumCall& call, std::string_view text, const GemmArguments& arguments, bool use_cublaslt,
            const CallContext& context);

}  // namespace gemmsmith::ops
