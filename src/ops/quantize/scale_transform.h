// What transform_sf_into_required_layout checks and decides. ops/quantize/scale_layouts.h has the conversions that it
// chooses.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "core/tensor.h"

namespace gemmsmith::ops {

inline constexpr const char* kTransformScales = "transform_sf_into_required_layout";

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

ScaleTransform required_scale_transform(const TransformArguments& arguments);

}  // namespace gemmsmith::ops
