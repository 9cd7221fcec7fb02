// The tilings and estimates for scales in blocks of 32 (kernels/sm90/gemm/step_main_loop.cuh).
#pragma once

#include <array>
#include <span>

#include "backends/sm90/cost_model.h"

namespace gemmsmith::sm90 {

// The canonical formats. The scales' type is a parameter of the kernel.
constexpr OperandFormat kStepRows{.scale = ScaleType::kFP32, .block_k = kMxScaleBlock};
constexpr OperandFormat kStepBlocks{.scale = ScaleType::kFP32, .block_rows = kMxScaleBlock, .block_k = kMxScaleBlock};
inline constexpr std::array kStepWeights = {kStepBlocks, kStepRows, kStepRows.with_element(DType::kE2M1)};

std::span<const Tiling> step_tilings(const GemmConfig& variant);

// `general` is the cost model's estimate, whose parts hold except for the mainloop's.
Estimate step_estimate(const GemmPlan& plan, const Gpu& gpu, const Workload& work, const Estimate& general);

}  // namespace gemmsmith::sm90
