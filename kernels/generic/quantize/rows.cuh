// Quantises in blocks along a row, after SwiGLU if asked. In each pass, sixteen lanes hold 128 columns of a row and
// find their largest magnitude by shuffles. Lane i then computes the scale of pass i, so that the divisions run in
// parallel. With few registers and no shared memory, a CTA of short tiles fits on an SM beside the GEMMs around it.
#pragma once

#include "kernels/common/gating.h"
#include "kernels/generic/quantize/e2m1.h"
#include "kernels/generic/quantize/runs.cuh"

namespace gemmsmith::generic {

// Stores the FP4 codes of the first `count` values, if there are any. E2M1 has no NaN, so a block whose scale is not
// finite gets zeros.
template <bool kVectors>
DEVICE_INLINE void store_fp4_run(u8* to, const float (&values)[kQuantizeRun], float factor, int count) {
    float scaled[kQuantizeRun];
    unrolled<kQuantizeRun>([&](auto i) { scaled[i] = __fmul_rn(values[i], factor); });
    const u32 codes = factor > 0 ? round_to_e2m1(scaled) : 0;
    if constexpr (!kVectors) {
        store_codes<false>(to, {codes, 0}, smaller(count, kQuantizeRun) / 2);
    } else if (count > 0) {
        ptx::store_element<DType::kFP32>(to, __uint_as_float(codes));
    }
}

template <const QuantizeConfig& config>
DEVICE_INLINE void quantize_row_tile(const QuantizeParams& params, const TilePlace& place) {
    constexpr int kLanesAcross = kQuantizeTile / kQuantizeRun;
    constexpr int kLanesPerBlock = config.block / kQuantizeRun;
    constexpr int kRowsPerPass = config.threads() / kLanesAcross;
    constexpr int kPasses = config.tile_rows() / kRowsPerPass;
    static_assert(kPasses <= kLanesPerBlock);
    const Quantization& step = params.step;
    const int first_row = place.down * config.tile_rows() + static_cast<int>(threadIdx.x / kLanesAcross);
    const int column = place.across * kQuantizeTile + static_cast<int>(threadIdx.x % kLanesAcross) * kQuantizeRun;
    const int own_pass = static_cast<int>(threadIdx.x % kLanesPerBlock);
    const auto count_at = [&](int pass) {
        return first_row + pass * kRowsPerPass < step.rows ? step.columns - column : 0;
    };
    const i64 stride = config.vectors ? bytes_of(config.type) : step.source.column_stride;
    const u8* from = step.source.at(place.matrix, first_row, 0) + column * stride;
    u8* to = step.plain.codes.at(place.matrix, first_row, 0) + column / config.codes_per_byte();
    // The prefetch also keeps ptxas from sinking the address arithmetic above below the PDL wait.
    if (config.short_tiles && count_at(0) > 0) {
        ptx::prefetch_line(from);
    }
    ptx::pdl_wait_then_trigger(params.pdl_trigger);

    Run<config.type> runs[kPasses];
    Run<config.type> ups[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
        runs[pass].template load<config.vectors>(from, stride, count_at(pass));
        if constexpr (config.swiglu) {
            ups[pass].template load<config.vectors>(from + step.columns * stride, stride, count_at(pass));
        }
        from += kRowsPerPass * step.source.row_stride;
    }

    float values[kPasses][kQuantizeRun];
    float own_magnitude = 0;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
        float magnitude = 0;
        if constexpr (config.swiglu) {
            unrolled<kQuantizeRun>(
                [&](auto i) { values[pass][i] = clamped_swiglu(runs[pass][i], ups[pass][i], step.swiglu_limit); });
            magnitude = ptx::block_magnitude<kLanesPerBlock>(values[pass]);
        } else {
            // Pairs of 16 bits take fewer instructions and registers than floats, so they are widened last.
            magnitude = ptx::max_across_lanes<kLanesPerBlock>(runs[pass].magnitudes().largest());
        }
        own_magnitude = pass == 0 || pass == own_pass ? magnitude : own_magnitude;
    }
    const float scale = block_scale(own_magnitude, step.ue8m0, config.largest_code());
    const float own_factor = 1 / scale;

#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
        const float factor = kPasses == 1 ? own_factor : __shfl_sync(kAllLanes, own_factor, pass, kLanesPerBlock);
        if constexpr (!config.swiglu) {
            unrolled<kQuantizeRun>([&](auto i) { values[pass][i] = runs[pass][i]; });
        }
        if constexpr (config.is_fp4()) {
            store_fp4_run<config.vectors>(to, values[pass], factor, count_at(pass));
        } else {
            store_codes<config.vectors>(to, encode_run([&](int i) { return values[pass][i] * factor; }),
                                        count_at(pass));
        }
        to += kRowsPerPass * step.plain.codes.row_stride;
    }
    const int row = first_row + own_pass * kRowsPerPass;
    const int block = static_cast<int>(static_cast<u32>(column) / config.block);
    if (own_pass < kPasses && row < step.rows && block * config.block < step.columns) {
        step.store_row_scale(place.matrix, row, block, scale);
    }
}

template <const QuantizeConfig& config>
DEVICE_INLINE void quantize_rows(const QuantizeParams& params) {
    if (params.step.pdl_trigger_early) {
        ptx::launch_dependents();
    }
#pragma unroll 1
    for (u32 index = blockIdx.x; index < params.tiles; index += gridDim.x) {
        quantize_row_tile<config>(params, place_of_tile(params, index));
    }
}

}  // namespace gemmsmith::generic
