// The calls that move scales between layouts. Bad arguments throw Error before any write.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "ops/args/argument.h"
#include "ops/gemm/gemm.h"

namespace gemmsmith::ops {

inline constexpr const char* kTransposeScales = "get_mn_major_tma_aligned_tensor";
inline constexpr const char* kPackScales = "get_mn_major_tma_aligned_packed_ue8m0_tensor";
inline constexpr const char* kPackKGroupedScales = "get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor";
inline constexpr const char* kTransformScales = "transform_sf_into_required_layout";

std::int64_t get_tma_aligned_size(std::int64_t x, std::int64_t element_size);

// Checks that `sf` is FP32 [mn, S] or [G, mn, S], for a caller that is about to allocate the result.
// Packing also takes UE8M0 bytes.
Argument checked_plain_scales(const char* call, const Tensor& tensor);

// `out` may have any strides. It has the shape of `sf`, or for packing a quarter of its columns.
// Packing rounds nothing: a scale that no byte stands for becomes NaN.
void transpose_scales(const char* call, const Tensor& sf, const Tensor& out, const CallContext& context);
void pack_scales(const char* call, const Tensor& sf, const std::optional<Tensor>& psum_layout, const Tensor& out,
                 const CallContext& context);

struct KGroupedScales {
    Tensor sf;  // [S, mn]
    KGroups groups;
    std::int64_t gran_k = 0;
    std::int64_t k_alignment = 0;
};

// Checks the arguments, and gives the rows of the result.
std::int64_t k_grouped_packed_rows(const KGroupedScales& scales);
void pack_k_grouped_scales(const KGroupedScales& scales, const Tensor& out, const CallContext& context);

enum class ScaleTransform : std::uint8_t { kKeep, kTranspose, kPack };

struct TransformArguments {
    Tensor sf;
    std::int64_t mn = 0;
    std::int64_t k = 0;
    std::span<const std::int64_t> recipe;  // (gran_mn, gran_k); or (gran_m, gran_n, gran_k), with `is_sfa`
    std::optional<std::int64_t> num_groups;
    std::optional<bool> is_sfa;
    bool may_pack = true;
};

// Checks the arguments of transform_sf_into_required_layout, and chooses among the conversions above.
ScaleTransform required_scale_transform(const TransformArguments& arguments);

}  // namespace gemmsmith::ops
