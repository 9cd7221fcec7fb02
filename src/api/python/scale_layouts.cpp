// Python allocates each result, between a function that checks the arguments and one that fills it.
#include "ops/quantize/scale_layouts.h"

#include <tvm/ffi/string.h>

#include "api/python/export.h"
#include "api/python/framework.h"
#include "api/python/tensor.h"

namespace gemmsmith::python {
namespace {

using tvm::ffi::String;

void check_plain_scales(const String& call, DLTensor* sf) {
    ops::checked_plain_scales(call.c_str(), to_tensor(sf, call.c_str(), "sf"));
}

void transpose_scales(const String& call, DLTensor* sf, DLTensor* out) {
    const Tensor source = to_tensor(sf, call.c_str(), "sf");
    ops::transpose_scales(call.c_str(), source, to_tensor(out, call.c_str(), "out"),
                          Framework(source.device).context());
}

void pack_scales(const String& call, DLTensor* sf, const OptionalTensor& psum_layout, DLTensor* out) {
    const Tensor source = to_tensor(sf, call.c_str(), "sf");
    ops::pack_scales(call.c_str(), source, to_tensor(psum_layout, call.c_str(), "psum_layout"),
                     to_tensor(out, call.c_str(), "out"), Framework(source.device).context());
}

ops::KGroupedScales to_k_grouped(DLTensor* sf, DLTensor* grouped_layout, std::span<const std::int64_t> ks_cpu,
                                 std::int64_t gran_k, std::int64_t k_alignment, bool use_psum_layout,
                                 const Optional<bool>& padded) {
    return {.sf = to_tensor(sf, ops::kPackKGroupedScales, "sf"),
            .groups = {.grouped_layout = to_tensor(grouped_layout, ops::kPackKGroupedScales, "grouped_layout"),
                       .ks_cpu = ks_cpu,
                       .use_psum_layout = use_psum_layout,
                       .use_padded_sf_layout = to_optional(padded)},
            .gran_k = gran_k,
            .k_alignment = k_alignment};
}

std::int64_t k_grouped_packed_rows(DLTensor* sf, DLTensor* grouped_layout, const Optional<Integers>& ks_cpu,
                                   std::int64_t gran_k, std::int64_t k_alignment, bool use_psum_layout,
                                   const Optional<bool>& padded) {
    const std::vector<std::int64_t> lengths = to_vector(ks_cpu);
    return ops::k_grouped_packed_rows(
        to_k_grouped(sf, grouped_layout, lengths, gran_k, k_alignment, use_psum_layout, padded));
}

void pack_k_grouped_scales(DLTensor* sf, DLTensor* grouped_layout, const Optional<Integers>& ks_cpu,
                           std::int64_t gran_k, std::int64_t k_alignment, bool use_psum_layout,
                           const Optional<bool>& padded, DLTensor* out) {
    const std::vector<std::int64_t> lengths = to_vector(ks_cpu);
    const ops::KGroupedScales scales =
        to_k_grouped(sf, grouped_layout, lengths, gran_k, k_alignment, use_psum_layout, padded);
    ops::pack_k_grouped_scales(scales, to_tensor(out, ops::kPackKGroupedScales, "out"),
                               Framework(scales.sf.device).context());
}

// The layout is only converted, so that its type is checked whether or not the scales are packed.
int required_scale_transform(DLTensor* sf, std::int64_t mn, std::int64_t k, const Integers& recipe,
                             const Optional<std::int64_t>& num_groups, const Optional<bool>& is_sfa, bool may_pack,
                             const OptionalTensor& /*psum_layout*/) {
    const std::vector<std::int64_t> sizes = to_vector(recipe);
    return static_cast<int>(ops::required_scale_transform({
        .sf = to_tensor(sf, ops::kTransformScales, "sf"),
        .mn = mn,
        .k = k,
        .recipe = sizes,
        .num_groups = to_optional(num_groups),
        .is_sfa = to_optional(is_sfa),
        .may_pack = may_pack,
    }));
}

}  // namespace

GEMMSMITH_EXPORT(get_tma_aligned_size, ops::get_tma_aligned_size)
GEMMSMITH_EXPORT(check_plain_scales, check_plain_scales)
GEMMSMITH_EXPORT(transpose_scales, transpose_scales)
GEMMSMITH_EXPORT(pack_scales, pack_scales)
GEMMSMITH_EXPORT(k_grouped_packed_rows, k_grouped_packed_rows)
GEMMSMITH_EXPORT(pack_k_grouped_scales, pack_k_grouped_scales)
GEMMSMITH_EXPORT(required_scale_transform, required_scale_transform)

}  // namespace gemmsmith::python
