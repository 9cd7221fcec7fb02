/* Conversions between the layouts of FP8 scales. The conventions are those of gemmsmith.h.
 *
 * Every tensor but a layout may have any strides. `out` lies apart from the inputs, and is written fastest when it is
 * MN-major: stride 1 along mn, and mn rounded up to 4 along K. Its padding is left alone.
 *
 * A packed INT32 holds the exponents (bits 23 to 30) of four scales along K, the first in its lowest byte. Nothing is
 * rounded: a scale that is neither zero nor a power of two becomes 255, which is NaN. Unused bytes are 0. Every fp8
 * GEMM takes packed scales in place of FP32 ones.
 */
#ifndef GEMMSMITH_SCALES_H
#define GEMMSMITH_SCALES_H

#include "gemmsmith/gemmsmith.h"

#ifdef __cplusplus
extern "C" {
#endif

/* `x` rounded up to the elements that fill a multiple of 16 bytes. `element_size` divides 16. */
GEMMSMITH_API gemmsmith_status gemmsmith_get_tma_aligned_size(int64_t x, int64_t element_size, int64_t* size);

/* Copies FP32 sf, [mn, S] or [G, mn, S], into FP32 `out` of the same shape. */
GEMMSMITH_API gemmsmith_status gemmsmith_get_mn_major_tma_aligned_tensor(const gemmsmith_tensor* sf,
                                                                         const gemmsmith_tensor* out,
                                                                         const gemmsmith_context* context);

/* Packs the same sf, or E8M0 bytes, into INT32 `out`, [mn, ceil(S / 4)] or [G, mn, ceil(S / 4)].
 *
 * `psum_layout` is NULL or, for one matrix, contiguous INT32 end offsets of groups of rows, as in an m_grouped call.
 * Rows outside every group then become 0. */
GEMMSMITH_API gemmsmith_status
gemmsmith_get_mn_major_tma_aligned_packed_ue8m0_tensor(const gemmsmith_tensor* sf, const gemmsmith_tensor* psum_layout,
                                                       const gemmsmith_tensor* out, const gemmsmith_context* context);

typedef struct gemmsmith_k_grouped_packing_options {
    size_t size;
    int64_t gran_k;          /* the elements of K that share a scale; 0 means 128 */
    int64_t use_psum_layout; /* not 0: grouped_layout holds end offsets */
    int64_t k_alignment;     /* what those are rounded up to; 0 means the alignment setting */
    const int64_t* ks_cpu;   /* a copy of the lengths in host memory, rounded up with end offsets; or NULL */
    int64_t ks_cpu_count;    /* G, or 0 without ks_cpu */
    /* With end offsets: above 0 if the gaps between groups have scales, below 0 if not, 0 to go by their size */
    int64_t use_padded_sf_layout;
} gemmsmith_k_grouped_packing_options;

/* Packs FP32 sf [S, mn], in which each group along K has ceil(length / gran_k) rows, into INT32 `out` [rows, mn]. Each
 * group starts a new row, and spare rows become 0. `grouped_layout` is as in a k_grouped call.
 *
 * `rows` is the sum of ceil(length / (4 * gran_k)) over `ks_cpu`, or without it (S + 3 * G) / 4. */
GEMMSMITH_API gemmsmith_status gemmsmith_get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor(
    const gemmsmith_tensor* sf, const gemmsmith_tensor* grouped_layout, const gemmsmith_tensor* out,
    const gemmsmith_k_grouped_packing_options* options, const gemmsmith_context* context);

#ifdef __cplusplus
}
#endif

#endif
