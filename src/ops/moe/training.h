// The steps around the GEMMs of an expert layer in training, as kernels/generic/moe_training/params.h describes them.
// Only the Python package calls them, for a layer that moe() accepts. It passes on SortedSlots as sort_slots() wrote
// them, so their entries are trusted.
#pragma once

#include <optional>

#include "core/call_context.h"
#include "ops/quantize/quantize.h"

namespace gemmsmith::ops {

// All are contiguous, and all but `weights` are int32.
struct SortedSlots {
    Tensor tokens;          // [slots]: each row's token
    Tensor weights;         // [slots], FP32: each row's routing weight
    Tensor rows;            // [T, top-k]: each slot's row, or -1
    Tensor ends;            // [E]
    Tensor padded_lengths;  // [E]
    Tensor tiles;           // [min(slots, slots / 128 + E), 2]
};

// For a matrix [slots, N]: pairs in blocks of 1 x 128 of that shape, and of [N, 128 * tiles]. Their rows start at
// multiples of 16 bytes.
struct SlotPairs {
    std::optional<QuantizedPair> plain;
    std::optional<QuantizedPair> transposed;
};

struct SwigluBackwardArguments {
    Tensor gate_up;
    Tensor dh;
    std::optional<double> activation_clamp;
    std::optional<Tensor> weight_terms;
    std::optional<QuantizedPair> weighted_h;
    SlotPairs gradient;
    std::optional<Tensor> unquantized_gradient;
};

// These check the arguments' forms, then run on their device. Bad arguments throw Error before any write.

void sort_slots(const Tensor& topk_idx, const Tensor& topk_weights, const std::optional<Tensor>& expert_map,
                const SortedSlots& sorted, const CallContext& context);

// `source` has a row for each slot or, with `of_tokens`, for each token.
void quantize_slots(const Tensor& source, bool of_tokens, const SortedSlots& sorted, const SlotPairs& pairs,
                    const CallContext& context);

void swiglu_backward(const SwigluBackwardArguments& arguments, const SortedSlots& sorted, const CallContext& context);

}  // namespace gemmsmith::ops
