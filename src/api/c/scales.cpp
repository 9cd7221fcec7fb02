#include "gemmsmith/scales.h"

#include "api/c/convert.h"
#include "api/c/status.h"
#include "ops/quantize/scale_layouts.h"
#include "ops/settings.h"

using namespace gemmsmith;
using namespace gemmsmith::c_api;

namespace {

std::span<const std::int64_t> lengths_in(const char* call, const gemmsmith_k_grouped_packing_options& options) {
    if (options.ks_cpu_count < 0 || (options.ks_cpu == nullptr) != (options.ks_cpu_count == 0)) {
        ops::refuse(call, "ks_cpu_count is ", options.ks_cpu_count, " and ks_cpu is ",
                    options.ks_cpu == nullptr ? "NULL" : "not NULL",
                    ". Give the lengths and the number of groups, or neither.");
    }
    return {options.ks_cpu, static_cast<std::size_t>(options.ks_cpu_count)};
}

}  // namespace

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
            .groups = {.grouped_layout = to_tensor(call, "grouped_layout", grouped_layout),
                       .ks_cpu = lengths_in(call, given),
                       .use_psum_layout = given.use_psum_layout != 0,
                       .use_padded_sf_layout = given.use_padded_sf_layout != 0
                                                   ? std::optional(given.use_padded_sf_layout > 0)
                                                   : std::nullopt},
            .gran_k = given.gran_k != 0 ? given.gran_k : kScaleBlock,
            .k_alignment = given.k_alignment != 0 ? given.k_alignment : ops::get_mk_alignment_for_contiguous_layout()};
        ops::pack_k_grouped_scales(scales, to_tensor(call, "out", out), to_context(call, context));
    });
}
