#include "gemmsmith/scales.h"

#include "api/c/gemm_arguments.h"
#include "api/c/status.h"
#include "core/settings.h"
#include "ops/quantize/scale_layouts.h"

using namespace gemmsmith;
using namespace gemmsmith::c_api;

gemmsmith_status gemmsmith_get_tma_aligned_size(int64_t x, int64_t element_size, int64_t* size) {
    return guarded(
        [&] { required("get_tma_aligned_size", "size", size) = ops::get_tma_aligned_size(x, element_size); });
}

gemmsmith_status gemmsmith_get_mn_major_tma_aligned_tensor(const gemmsmith_tensor* sf, const gemmsmith_tensor* out,
                                                           const gemmsmith_context* context) {
    return guarded([&] {
        const char* call = ops::kTransposeScales;
        ops::transpose_scales(call, to_tensor(call, "sf", sf), to_tensor(call, "out", out), to_context(call, context));
    });
}

gemmsmith_status gemmsmith_get_mn_major_tma_aligned_packed_ue8m0_tensor(const gemmsmith_tensor* sf,
                                                                        const gemmsmith_tensor* psum_layout,
                                                                        const gemmsmith_tensor* out,
                                                                        const gemmsmith_context* context) {
    return guarded([&] {
        const char* call = ops::kPackScales;
        ops::pack_scales(call, to_tensor(call, "sf", sf), to_optional_tensor(call, "psum_layout", psum_layout),
                         to_tensor(call, "out", out), to_context(call, context));
    });
}

gemmsmith_status gemmsmith_get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor(
    const gemmsmith_tensor* sf, const gemmsmith_tensor* grouped_layout, const gemmsmith_tensor* out,
    const gemmsmith_k_grouped_packing_options* options, const gemmsmith_context* context) {
    return guarded([&] {
        const char* call = ops::kPackKGroupedScales;
        const gemmsmith_k_grouped_packing_options given = read_tagged(call, "options", options);
        const ops::KGroupedScales scales{
            .sf = to_tensor(call, "sf", sf),
            .groups = to_k_groups(call, grouped_layout, given),
            .gran_k = unless_zero(given.gran_k).value_or(kScaleBlock),
            .k_alignment = unless_zero(given.k_alignment).value_or(settings.contiguous_alignment.load())};
        ops::pack_k_grouped_scales(scales, to_tensor(call, "out", out), to_context(call, context));
    });
}
