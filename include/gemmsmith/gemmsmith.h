/* gemmsmith's C interface. It needs no CUDA header, and any thread may call any function.
 *
 * A program built against this header works with every later release. A struct whose first field is `size` may gain
 * fields: zero all of it, set `size` to its sizeof, then fill in what you need. Zero is every field's default.
 */
#ifndef GEMMSMITH_GEMMSMITH_H
#define GEMMSMITH_GEMMSMITH_H

#include <stddef.h>
#include <stdint.h>

#define GEMMSMITH_VERSION_MAJOR 0
#define GEMMSMITH_VERSION_MINOR 1
#define GEMMSMITH_VERSION_PATCH 0

#define GEMMSMITH_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

/* The loaded library's version, such as "0.1.0". */
GEMMSMITH_API const char* gemmsmith_version(void);

/* ---- Errors ---- */

/* Later releases may add codes. Any code but GEMMSMITH_OK is a failure. */
typedef int32_t gemmsmith_status;
enum {
    GEMMSMITH_OK = 0,
    GEMMSMITH_INVALID_ARGUMENT = 1, /* the caller can fix the call; nothing was written */
    GEMMSMITH_UNAVAILABLE = 2,      /* the machine lacks a driver, NVRTC, a supported GPU or a cached kernel */
    GEMMSMITH_OUT_OF_MEMORY = 3,
    GEMMSMITH_INTERNAL_ERROR = 4 /* the driver or the compiler failed, or GEMMSMITH_CHECK=2 found a wrong value */
};

/* What went wrong in this thread's latest failed call, or "". Valid until the thread's next failure. */
GEMMSMITH_API const char* gemmsmith_last_error(void);

/* ---- Tensors ---- */

typedef int32_t gemmsmith_dtype;
enum {
    GEMMSMITH_FLOAT32 = 1,
    GEMMSMITH_FLOAT16 = 2,
    GEMMSMITH_BFLOAT16 = 3,
    GEMMSMITH_FLOAT8_E4M3 = 4, /* the finite form, whose largest value is 448 */
    GEMMSMITH_FLOAT8_E5M2 = 5,
    GEMMSMITH_INT32 = 6,
    GEMMSMITH_UINT8 = 7,
    GEMMSMITH_INT8 = 8,
    GEMMSMITH_INT64 = 9,
    GEMMSMITH_FLOAT4_E2M1_X2 = 10, /* a byte of two FP4 values. INT8 and UINT8 data mean the same */
    GEMMSMITH_FLOAT8_E8M0 = 11     /* the scale 2^(byte - 127). UINT8 scales mean the same */
};

/* A GPU's CUDA ordinal, or GEMMSMITH_CPU. */
typedef int32_t gemmsmith_device;
enum { GEMMSMITH_CPU = -1 };

enum { GEMMSMITH_MAX_RANK = 6 };

/* A view of the caller's memory. Its layout never changes. Strides count elements. */
typedef struct gemmsmith_tensor {
    void* data;
    gemmsmith_dtype dtype;
    gemmsmith_device device;
    int64_t rank;
    int64_t shape[GEMMSMITH_MAX_RANK];
    int64_t strides[GEMMSMITH_MAX_RANK];
} gemmsmith_tensor;

/* A packed row-major matrix. Change `strides` afterwards for any other layout. */
GEMMSMITH_API gemmsmith_tensor gemmsmith_matrix(const void* data, gemmsmith_dtype dtype, gemmsmith_device device,
                                                int64_t rows, int64_t columns);

/* One packed row-major matrix for each group, one after another. */
GEMMSMITH_API gemmsmith_tensor gemmsmith_matrices(const void* data, gemmsmith_dtype dtype, gemmsmith_device device,
                                                  int64_t groups, int64_t rows, int64_t columns);

GEMMSMITH_API gemmsmith_tensor gemmsmith_vector(const void* data, gemmsmith_dtype dtype, gemmsmith_device device,
                                                int64_t length);

/* ---- Operations ---- */

/* Where a GPU call runs and gets its workspace. Calls on the CPU do not use it. */
typedef struct gemmsmith_context {
    size_t size;
    void* stream; /* a cudaStream_t or CUstream of the tensors' device; NULL is the default stream */
    /* Give both callbacks or neither. With neither, the driver allocates in stream order.
     * `allocate` returns 256-byte aligned memory that work queued on `stream` may use, or NULL if there is none.
     * `release` is called once that work is queued, so the memory may only be reused in stream order. */
    void* (*allocate)(void* user, size_t bytes, int device, void* stream);
    void (*release)(void* user, void* memory, int device, void* stream);
    void* user;
} gemmsmith_context;

/* A call refuses an option that it does not take. */
typedef struct gemmsmith_gemm_options {
    size_t size;
    const gemmsmith_tensor* c;    /* of d's shape and dtype: d itself, or apart from d. Not for m_grouped calls */
    const gemmsmith_tensor* bias; /* [N]: BF16, FP16 or FP32. Only for calls without groups */
    const double* alpha;          /* in host memory; NULL means 1 */
    /* The rows and the elements of K that share a scale. Give both or neither. `recipe_a` has 1 row, `recipe_b` has
     * 1, 32 or 128, and each has 32 or 128 of K. The defaults are {1, 128} and {128, 128}; but {1, 128} for packed
     * scales of b and in k_grouped calls, and outside those calls {1, 32} for scales that are bytes.
     * Outside k_grouped calls, a size may also be the call's own M, N or K, for FP8 with FP32 scales: {1, K} is one
     * scale for each row, and {N, K} one for the whole of b. */
    int64_t recipe_a[2];
    int64_t recipe_b[2];
    int64_t constant_weights; /* not 0: a promise that no earlier kernel still writes b or its scales */
    int64_t use_psum_layout;  /* not 0: grouped_layout holds end offsets */
    int64_t expected_m;       /* a hint of a group's rows, for masked calls and m_grouped calls with end offsets */
    const int64_t* ks_cpu;    /* for k_grouped calls: a copy of the lengths in host memory, or NULL */
    int64_t ks_cpu_count;     /* G, or 0 without ks_cpu */
    /* For k_grouped calls: above 0 if the gaps between groups have scales, below 0 if not, 0 to go by their size */
    int64_t use_padded_sf_layout;
    /* Makes d E4M3: the result is rounded to BF16, and quantised along its rows as by gemmsmith_quantize. These have
     * d's shape with the columns in blocks of 128 or of 32, which that shape tells apart: FP32, or powers of two packed
     * as scales.h says. Packed ones cannot tell the block for 33 to 128 columns, and are then refused. Not with c. */
    const gemmsmith_tensor* d_scales;
} gemmsmith_gemm_options;

/* Every GEMM below accumulates in FP32 and runs on the tensors' device. On a GPU it queues the work and returns; on
 * the CPU it returns with the result. `options` and `context` may be NULL.
 *
 * In an fp8 call, a and b are each E4M3, E5M2 or FP4, whose two values in a byte are neighbours along the dimension
 * with stride 1, the first in the low half. Scales are FP32, E8M0 bytes, or packed as scales.h says. In a bf16 call,
 * both are BF16 or both are FP16.
 * d is BF16, FP16 or FP32, or E4M3 with `d_scales`, and has last stride 1. Inputs may have any strides. */

/* d = c + alpha * a * transpose(b) + bias. The shapes of an nt call are:
 *
 *   a  [M, K]    a_scales  [M, ceil(K / recipe_a[1])]
 *   b  [N, K]    b_scales  [ceil(N / recipe_b[0]), ceil(K / recipe_b[1])]
 *   d  [M, N]
 *
 * An nn call takes b and its scales transposed, a tt call takes a and its scales transposed, and a tn call both. */
GEMMSMITH_API gemmsmith_status gemmsmith_fp8_gemm_nt(const gemmsmith_tensor* a, const gemmsmith_tensor* a_scales,
                                                     const gemmsmith_tensor* b, const gemmsmith_tensor* b_scales,
                                                     const gemmsmith_tensor* d, const gemmsmith_gemm_options* options,
                                                     const gemmsmith_context* context);
GEMMSMITH_API gemmsmith_status gemmsmith_fp8_gemm_nn(const gemmsmith_tensor* a, const gemmsmith_tensor* a_scales,
                                                     const gemmsmith_tensor* b, const gemmsmith_tensor* b_scales,
                                                     const gemmsmith_tensor* d, const gemmsmith_gemm_options* options,
                                                     const gemmsmith_context* context);
GEMMSMITH_API gemmsmith_status gemmsmith_fp8_gemm_tn(const gemmsmith_tensor* a, const gemmsmith_tensor* a_scales,
                                                     const gemmsmith_tensor* b, const gemmsmith_tensor* b_scales,
                                                     const gemmsmith_tensor* d, const gemmsmith_gemm_options* options,
                                                     const gemmsmith_context* context);
GEMMSMITH_API gemmsmith_status gemmsmith_fp8_gemm_tt(const gemmsmith_tensor* a, const gemmsmith_tensor* a_scales,
                                                     const gemmsmith_tensor* b, const gemmsmith_tensor* b_scales,
                                                     const gemmsmith_tensor* d, const gemmsmith_gemm_options* options,
                                                     const gemmsmith_context* context);
GEMMSMITH_API gemmsmith_status gemmsmith_bf16_gemm_nt(const gemmsmith_tensor* a, const gemmsmith_tensor* b,
                                                      const gemmsmith_tensor* d, const gemmsmith_gemm_options* options,
                                                      const gemmsmith_context* context);
GEMMSMITH_API gemmsmith_status gemmsmith_bf16_gemm_nn(const gemmsmith_tensor* a, const gemmsmith_tensor* b,
                                                      const gemmsmith_tensor* d, const gemmsmith_gemm_options* options,
                                                      const gemmsmith_context* context);
GEMMSMITH_API gemmsmith_status gemmsmith_bf16_gemm_tn(const gemmsmith_tensor* a, const gemmsmith_tensor* b,
                                                      const gemmsmith_tensor* d, const gemmsmith_gemm_options* options,
                                                      const gemmsmith_context* context);
GEMMSMITH_API gemmsmith_status gemmsmith_bf16_gemm_tt(const gemmsmith_tensor* a, const gemmsmith_tensor* b,
                                                      const gemmsmith_tensor* d, const gemmsmith_gemm_options* options,
                                                      const gemmsmith_context* context);

/* Each row of a [M, K] is multiplied by its own group's matrix of b [G, N, K], or [G, K, N] for nn, into d [M, N].
 *
 * `grouped_layout` is contiguous INT32 on the tensors' device. It is [M], and holds each row's group, or -1 for a row
 * of padding. With `use_psum_layout` it is [G], and holds each group's end row; a group starts at the previous end,
 * rounded up to the alignment setting. Padding gets zeros. Rows past the last aligned end are left alone. */
GEMMSMITH_API gemmsmith_status gemmsmith_m_grouped_fp8_gemm_nt_contiguous(
    const gemmsmith_tensor* a, const gemmsmith_tensor* a_scales, const gemmsmith_tensor* b,
    const gemmsmith_tensor* b_scales, const gemmsmith_tensor* d, const gemmsmith_tensor* grouped_layout,
    const gemmsmith_gemm_options* options, const gemmsmith_context* context);
GEMMSMITH_API gemmsmith_status gemmsmith_m_grouped_fp8_gemm_nn_contiguous(
    const gemmsmith_tensor* a, const gemmsmith_tensor* a_scales, const gemmsmith_tensor* b,
    const gemmsmith_tensor* b_scales, const gemmsmith_tensor* d, const gemmsmith_tensor* grouped_layout,
    const gemmsmith_gemm_options* options, const gemmsmith_context* context);
GEMMSMITH_API gemmsmith_status gemmsmith_m_grouped_bf16_gemm_nt_contiguous(
    const gemmsmith_tensor* a, const gemmsmith_tensor* b, const gemmsmith_tensor* d,
    const gemmsmith_tensor* grouped_layout, const gemmsmith_gemm_options* options, const gemmsmith_context* context);
GEMMSMITH_API gemmsmith_status gemmsmith_m_grouped_bf16_gemm_nn_contiguous(
    const gemmsmith_tensor* a, const gemmsmith_tensor* b, const gemmsmith_tensor* d,
    const gemmsmith_tensor* grouped_layout, const gemmsmith_gemm_options* options, const gemmsmith_context* context);

/* The first masked_m[g] rows of a[g] are multiplied by b[g] into d[g], and later rows of d[g] are left alone.
 * a is [G, M, K], b is [G, N, K], d is [G, M, N], and `masked_m` is contiguous INT32 [G] on their device. */
GEMMSMITH_API gemmsmith_status gemmsmith_m_grouped_fp8_gemm_nt_masked(
    const gemmsmith_tensor* a, const gemmsmith_tensor* a_scales, const gemmsmith_tensor* b,
    const gemmsmith_tensor* b_scales, const gemmsmith_tensor* d, const gemmsmith_tensor* masked_m,
    const gemmsmith_gemm_options* options, const gemmsmith_context* context);
GEMMSMITH_API gemmsmith_status gemmsmith_m_grouped_bf16_gemm_nt_masked(
    const gemmsmith_tensor* a, const gemmsmith_tensor* b, const gemmsmith_tensor* d, const gemmsmith_tensor* masked_m,
    const gemmsmith_gemm_options* options, const gemmsmith_context* context);

/* d[g] = c[g] + alpha * a_g * transpose(b_g), where d is [G, M, N] and each group has its own length along K.
 *
 *   tn  a [K, M]    a_scales [S, M]    the groups are stacked along K
 *   nt  a [K * M]   a_scales [M, S]    each group's row-major [M, length] matrix, one after another
 *
 * b is like a, with N for M. K is the sum of the lengths, and S the sum of ceil(length / recipe_a[1]).
 *
 * `grouped_layout` is contiguous INT32 [G] on the tensors' device, and holds the lengths. With `use_psum_layout`, for
 * tn only, it holds end offsets as above. K then includes the gaps, and `ks_cpu` holds the lengths rounded up.
 * Scales for the gaps too, K / recipe_a[1] in all, are padded ones: see `use_padded_sf_layout`. */
GEMMSMITH_API gemmsmith_status gemmsmith_k_grouped_fp8_gemm_nt_contiguous(
    const gemmsmith_tensor* a, const gemmsmith_tensor* a_scales, const gemmsmith_tensor* b,
    const gemmsmith_tensor* b_scales, const gemmsmith_tensor* d, const gemmsmith_tensor* grouped_layout,
    const gemmsmith_gemm_options* options, const gemmsmith_context* context);
GEMMSMITH_API gemmsmith_status gemmsmith_k_grouped_fp8_gemm_tn_contiguous(
    const gemmsmith_tensor* a, const gemmsmith_tensor* a_scales, const gemmsmith_tensor* b,
    const gemmsmith_tensor* b_scales, const gemmsmith_tensor* d, const gemmsmith_tensor* grouped_layout,
    const gemmsmith_gemm_options* options, const gemmsmith_context* context);
GEMMSMITH_API gemmsmith_status gemmsmith_k_grouped_bf16_gemm_tn_contiguous(
    const gemmsmith_tensor* a, const gemmsmith_tensor* b, const gemmsmith_tensor* d,
    const gemmsmith_tensor* grouped_layout, const gemmsmith_gemm_options* options, const gemmsmith_context* context);

/* ---- Settings, for the whole process ---- */

/* The most SMs that a kernel occupies. 0, the default, means all of them. */
GEMMSMITH_API gemmsmith_status gemmsmith_set_num_sms(int64_t count);
/* The limit, or else the current GPU's SMs, or with no GPU the CPU's threads. */
GEMMSMITH_API gemmsmith_status gemmsmith_get_num_sms(int64_t* count);

/* Programmatic dependent launch (PDL), which is on by default and never changes a result. */
GEMMSMITH_API gemmsmith_status gemmsmith_set_pdl(int enabled);
GEMMSMITH_API gemmsmith_status gemmsmith_get_pdl(int* enabled);

/* Results always repeat. This also makes a row's bits independent of the other rows, of the grouping of rows and of the
 * SM limit. It starts as GEMMSMITH_DETERMINISTIC was when the library was loaded. */
GEMMSMITH_API gemmsmith_status gemmsmith_use_deterministic_algorithms(int enabled);
GEMMSMITH_API gemmsmith_status gemmsmith_are_deterministic_algorithms_enabled(int* enabled);

/* A tensor-core throttle from 0 to 100, where 0 means 100. Hopper's kernels do not use it. */
GEMMSMITH_API gemmsmith_status gemmsmith_set_tc_util(int64_t percent);
GEMMSMITH_API gemmsmith_status gemmsmith_get_tc_util(int64_t* percent);

/* Asks for tiles whose sides are multiples of these. The default is 1 and 1. */
GEMMSMITH_API gemmsmith_status gemmsmith_set_block_size_multiple_of(int64_t m, int64_t n);

/* The rows that each group of a contiguous grouped layout is padded to. The default is 128. */
GEMMSMITH_API gemmsmith_status gemmsmith_set_mk_alignment_for_contiguous_layout(int64_t alignment);
GEMMSMITH_API gemmsmith_status gemmsmith_get_mk_alignment_for_contiguous_layout(int64_t* alignment);

/* ---- Kernels and counters ---- */

/* Compiles the serving catalogue into the disk cache, on all cores, so that serving waits for no compiler.
 * `target` is such as "sm_90a", which needs no GPU, or NULL for the current GPU's. */
GEMMSMITH_API gemmsmith_status gemmsmith_warmup(const char* target);

typedef struct gemmsmith_stats {
    size_t size;
    int64_t compiled;      /* kernels that NVRTC compiled */
    int64_t compile_us;    /* the time that took, summed over threads */
    int64_t cache_hits;    /* kernels read from the disk cache */
    int64_t loaded;        /* kernels handed to the driver */
    int64_t launches;      /* kernels queued */
    int64_t scratch_bytes; /* workspace requested in all */
    int64_t cpu_calls;     /* GEMMs computed on the CPU */
} gemmsmith_stats;

/* Fills the first `stats->size` bytes with this process's counters, and with 0 for any that it does not know. */
GEMMSMITH_API gemmsmith_status gemmsmith_get_stats(gemmsmith_stats* stats);

#ifdef __cplusplus
}
#endif

#endif
