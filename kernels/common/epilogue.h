// What a GEMM does with a finished FP32 accumulator:
//
//     d[i, j] = activation(alpha * column_scale[j] * accumulator[i, j] + bias[j]) + beta * c[i, j]
//
// The column scale is b's own, where b has one for each row and a backend leaves that out of its mainloop.
// The arithmetic is here, for the kernels and the CPU backend alike. Each kernel's own epilogue only moves the data.
#pragma once

#include "kernels/common/activation.h"
#include "kernels/common/dtype.h"
#include "kernels/common/fields.h"
#include "kernels/common/integers.h"
#include "kernels/common/tensor_map.h"

namespace gemmsmith {

// Vectors can be stored around gaps only if tiles and gaps start at multiples of this many columns.
constexpr int kGapColumns = 64;

// The GEMM's columns are heads of left + right. In d, each head has `mid` more between those, which are left alone.
struct ColumnGaps {
    int left = 0;
    int mid = 0;  // 0 for no gaps, and then the other two mean nothing
    int right = 0;

    // The column of d that a column of the GEMM goes to.
    [[nodiscard]] constexpr int place(int column) const {
        return mid == 0 ? column : column + static_cast<int>((static_cast<u32>(column) + right) / (left + right)) * mid;
    }

    // The width of d, for a GEMM with n columns.
    [[nodiscard]] constexpr int width(int n) const { return mid == 0 ? n : n + n / (left + right) * mid; }
};

constexpr int kInterleavedRun = 8;

// With a gate, b holds an expert's gate and up weights, and d is half as wide (see Swiglu in core/problems/gemm.h).
enum class Gate : unsigned char {
    kNone,
    kSwiglu,             // all gate rows, then all up rows
    kInterleavedSwiglu,  // runs of kInterleavedRun gate rows alternate with as many up rows
};

// How results leave the SM. Separate kernels compile much faster than one that holds every way.
enum class Store : unsigned char {
    kVectors,       // d is aligned to 16 bytes, and c is absent or is an FP32 d
    kElements,      // any d and any c
    kVectorsWithC,  // a dense GEMM's d and c are aligned to 16 bytes, and of a 16-bit type
};

// The part of an epilogue that selects a kernel. Requests and kernel configs copy it whole.
struct EpilogueConfig {
    DType d = DType::kBF16;  // with a gate: the type that gate and up are rounded to
    Gate gate = Gate::kNone;
    bool has_gaps = false;  // see ColumnGaps
    Activation activation = Activation::kNone;

    GEMMSMITH_FIELDS(d, gate, has_gaps, activation)
    constexpr bool operator==(const EpilogueConfig&) const = default;

    [[nodiscard]] constexpr bool is_gated() const { return gate != Gate::kNone; }
};

// The part that a kernel reads at run time, with the place of d. Strides count bytes.
struct OutputParams {
    u8* d;
    const u8* c;     // may be null
    const u8* bias;  // may be null
    i64 d_stride;
    i64 d_group_stride;
    i64 c_stride;
    i64 c_group_stride;
    i64 bias_stride;
    float alpha;
    float beta;
    ColumnGaps gaps;
    DType bias_type;
    bool affine;       // there is a bias, or alpha is not 1
    bool accumulates;  // c is d, and a TMA reduction adds the result to it
    CachePolicy policy = CachePolicy::kNormal;

    [[nodiscard]] constexpr u8* d_row(int group, int row) const { return d + group * d_group_stride + row * d_stride; }
    [[nodiscard]] constexpr const u8* c_row(int group, int row) const {
        return c + group * c_group_stride + row * c_stride;
    }
};

// The formula has two steps, since c is loaded, or added by TMA, only where d is stored.
// `factor` is alpha, times the column scale if there is one.
__attribute__((always_inline)) inline float epilogue_value(float accumulator, float factor, float bias,
                                                           Activation activation = Activation::kNone) {
    return activate(activation, fmaf(accumulator, factor, bias));
}

inline float with_residual(float value, float c, float beta) {
    return fmaf(c, beta, value);
}

}  // namespace gemmsmith
