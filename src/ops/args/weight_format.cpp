#include "ops/args/weight_format.h"

namespace gemmsmith::ops {
namespace {

// A shape fits two of these only where they give each element the same scale, so the one with the faster kernels comes
// first. python/gemmsmith/_ops/weight_formats.py has the same lists.
constexpr std::array<ScaleBlock, 2> kFp4WeightBlocks = {{{1, kMxScaleBlock}, {1, kScaleBlock}}};
constexpr std::array<ScaleBlock, 7> kFp8WeightBlocks = {{{kScaleRows, kScaleBlock},
                                                         kPerTensor,
                                                         kPerChannel,
                                                         {1, kScaleBlock},
                                                         {1, kMxScaleBlock},
                                                         {kMxScaleBlock, kMxScaleBlock},
                                                         {kScaleRows, kMxScaleBlock}}};
constexpr const char* kFormats =
    "Use one of the formats: FP8 in blocks of 128x128, 32x32, 1x128 or 1x32 (MXFP8), or FP4 in blocks of 1x32 (MXFP4) "
    "or 1x128, with float32 or UE8M0 scales; or FP8 with a float32 scale per channel or per tensor.";

}  // namespace

std::string advice_on_columns(const Argument& weight, std::int64_t features, std::string otherwise) {
    if (holds_fp4(weight) && weight.columns() == features) {
        return concat("Integer data is read as FP4, and there is no INT8 format. ", kFormats);
    }
    return otherwise;
}

Operand weight_operand(const Argument& weight, const std::optional<Tensor>& scales, const Outputs& outputs) {
    const std::optional<Tensor> full = with_full_rank(scales, weight);
    std::span<const ScaleBlock> blocks = kFp8WeightBlocks;
    if (holds_fp4(weight)) {
        blocks = kFp4WeightBlocks;
    }
    return checked_operand(weight, checked_scales(weight, full, kScaleTypes, kFormats),
                           {.blocks = blocks, .advice = [] { return kFormats; }}, outputs);
}

}  // namespace gemmsmith::ops
