// The steps around the GEMMs of an expert layer in training.
#include "api/python/export.h"
#include "api/python/framework.h"
#include "api/python/tensor.h"
#include "ops/moe/moe.h"
#include "ops/moe/training.h"

namespace gemmsmith::python {
namespace {

constexpr const char* kCall = ops::kMoeName;

ops::SortedSlots to_slots(DLTensor* tokens, DLTensor* weights, DLTensor* rows, DLTensor* ends, DLTensor* padded_lengths,
                          DLTensor* tiles) {
    return {to_tensor(tokens, kCall, "tokens"),
            to_tensor(weights, kCall, "weights"),
            to_tensor(rows, kCall, "rows"),
            to_tensor(ends, kCall, "ends"),
            to_tensor(padded_lengths, kCall, "padded_lengths"),
            to_tensor(tiles, kCall, "tiles")};
}

std::optional<ops::QuantizedPair> to_pair(const OptionalTensor& data, const OptionalTensor& scales) {
    if (!data.has_value() || !scales.has_value()) {
        return std::nullopt;
    }
    return ops::QuantizedPair{to_tensor(*data, kCall, "data"), to_tensor(*scales, kCall, "scales")};
}

void sort_slots(DLTensor* tokens, DLTensor* weights, DLTensor* rows, DLTensor* ends, DLTensor* padded_lengths,
                DLTensor* tiles, DLTensor* topk_idx, DLTensor* topk_weights, const OptionalTensor& expert_map) {
    const ops::SortedSlots sorted = to_slots(tokens, weights, rows, ends, padded_lengths, tiles);
    ops::sort_slots(to_tensor(topk_idx, kCall, "topk_idx"), to_tensor(topk_weights, kCall, "topk_weights"),
                    to_tensor(expert_map, kCall, "expert_map"), sorted, Framework(sorted.rows.device).context());
}

void quantize_slots(DLTensor* tokens, DLTensor* weights, DLTensor* rows, DLTensor* ends, DLTensor* padded_lengths,
                    DLTensor* tiles, DLTensor* source, bool of_tokens, const OptionalTensor& data,
                    const OptionalTensor& scales, const OptionalTensor& transposed_data,
                    const OptionalTensor& transposed_scales) {
    const ops::SortedSlots sorted = to_slots(tokens, weights, rows, ends, padded_lengths, tiles);
    ops::quantize_slots(to_tensor(source, kCall, "source"), of_tokens, sorted,
                        {to_pair(data, scales), to_pair(transposed_data, transposed_scales)},
                        Framework(sorted.rows.device).context());
}

void swiglu_backward(DLTensor* tokens, DLTensor* weights, DLTensor* rows, DLTensor* ends, DLTensor* padded_lengths,
                     DLTensor* tiles, DLTensor* gate_up, DLTensor* dh, const Optional<double>& clamp,
                     const OptionalTensor& weight_terms, const OptionalTensor& h_data, const OptionalTensor& h_scales,
                     const OptionalTensor& data, const OptionalTensor& scales, const OptionalTensor& transposed_data,
                     const OptionalTensor& transposed_scales, const OptionalTensor& unquantized_gradient) {
    const ops::SortedSlots sorted = to_slots(tokens, weights, rows, ends, padded_lengths, tiles);
    ops::swiglu_backward({.gate_up = to_tensor(gate_up, kCall, "gate_up"),
                          .dh = to_tensor(dh, kCall, "dh"),
                          .activation_clamp = to_optional(clamp),
                          .weight_terms = to_tensor(weight_terms, kCall, "weight_terms"),
                          .weighted_h = to_pair(h_data, h_scales),
                          .gradient = {to_pair(data, scales), to_pair(transposed_data, transposed_scales)},
                          .unquantized_gradient = to_tensor(unquantized_gradient, kCall, "gradient")},
                         sorted, Framework(sorted.rows.device).context());
}

}  // namespace

GEMMSMITH_EXPORT(sort_slots, sort_slots)
GEMMSMITH_EXPORT(quantize_slots, quantize_slots)
GEMMSMITH_EXPORT(swiglu_backward, swiglu_backward)

}  // namespace gemmsmith::python
