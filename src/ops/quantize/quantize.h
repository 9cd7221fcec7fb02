// The quantisers and the dequantiser, as calls that write into the caller's tensors.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "core/call_context.h"
#include "core/tensor.h"
#include "kernels/common/dtype.h"

namespace gemmsmith::ops {

struct QuantizedPair {
    Tensor data;
    Tensor scales;
};

struct QuantizeArguments {
    Tensor x;                                 // [rows, columns], or [matrices, rows, columns]
    std::optional<QuantizedPair> result;      // x, quantised: to FP4 if the data has a dtype of FP4
    std::optional<QuantizedPair> transposed;  // the transpose of x, quantised in blocks of the same shape
    std::array<std::int64_t, 2> block = {1, kScaleBlock};
    bool ue8m0 = false;
    bool swiglu = false;  // x holds the gate's columns and then as many of up, and their SwiGLU is quantised
    std::optional<double> activation_clamp;
};

// Checks the arguments, then runs on their device. Bad arguments throw Error before any write.
void quantize(const char* call, const QuantizeArguments& arguments, const CallContext& context);

// The same for both pairs in blocks of 1 x 128, where the int32 `ends` cut x into groups as RowGroups says
// (kernels/generic/quantize/params.h). The transposed pair may have any number of whole tiles.
void quantize_groups(const char* call, const QuantizeArguments& arguments, const Tensor& ends,
                     const Tensor& padded_lengths, const CallContext& context);

// Writes the values of an FP4 pair in blocks of 1 x `block` into the FP32 `values`.
void dequantize(const char* call, const QuantizedPair& pair, std::int64_t block, const Tensor& values,
                const CallContext& context);

}  // namespace gemmsmith::ops
