#include "backends/sm90/catalogue.h"

#include <algorithm>
#include <span>

#include "backends/portable/plan.h"
#include "backends/sm90/indexer_plan.h"
#include "backends/sm90/tilings.h"

namespace gemmsmith::plan {
namespace {

std::span<const Tiling> list_for(const GemmConfig& variant) {
    if (variant.schedule == Schedule::kSymmetric) {
        return kSymmetricTilings;
    }
    if (variant.schedule == Schedule::kSummed) {
        return kSummedTilings;
    }
    if (variant.fp4()) {
        return kFp4Tilings;
    }
    const bool dense = variant.has_known_tiles();
    if (!variant.scaled()) {
        return dense ? std::span<const Tiling>(kPlainTilings) : kPlainGroupTilings;
    }
    if (variant.b_row_scales) {
        return kRowScaledTilings;
    }
    return dense ? std::span<const Tiling>(kScaledTilings) : kScaledGroupTilings;
}

// The largest tiles with a scale for each row of b, or with an expander, have no register for a costlier epilogue.
int most_accumulators(const GemmConfig& variant) {
    if (variant.b_row_scales && (variant.store != Store::kVectors || variant.schedule == Schedule::kRowGroups)) {
        return 256 * 96;
    }
    return variant.fp4() && variant.d == DType::kFP32 ? 256 * 112 : 256 * 256;
}

void add_tilings(std::vector<Kernel>& kernels, GemmConfig variant) {
    for (const Tiling& tiling : tilings_for(variant)) {
        variant.tiling = tiling;
        kernels.emplace_back(variant);
    }
}

bool is_for_serving(const GemmConfig& variant) {
    const bool is_served = variant.schedule == Schedule::kDense || variant.schedule == Schedule::kRowGroups ||
                           (variant.schedule == Schedule::kBatch && variant.store == Store::kVectors);
    if (variant.fp4()) {
        return variant.schedule != Schedule::kBatch && is_served && variant.b_packed_scales &&
               variant.d == DType::kBF16 && variant.store == Store::kVectors;
    }
    // Experts have a scale for each row where a tensor-parallel shard cuts their blocks.
    const bool has_served_scales =
        !variant.b_row_scales || (variant.schedule == Schedule::kRowGroups && variant.store == Store::kVectors);
    return is_served && (variant.a == DType::kE4M3 || variant.a == DType::kBF16) && variant.b == variant.a &&
           variant.d == DType::kBF16 && has_served_scales && !variant.a_transposed && !variant.b_transposed &&
           !variant.has_gaps;
}

// Whether some call takes these operands with this schedule.
bool exists(const GemmConfig& variant) {
    if (variant.fp4()) {
        return variant.schedule == Schedule::kDense || variant.schedule == Schedule::kRowGroups;
    }
    if (variant.has_gaps) {
        return variant.schedule == Schedule::kDense;
    }
    if (variant.schedule == Schedule::kSymmetric) {
        return !variant.scaled() && variant.a_transposed == variant.b_transposed;
    }
    return variant.schedule == Schedule::kSummed ? !variant.scaled()
                                                 : variant.has_known_tiles() || variant.a != DType::kFP32;
}

// Every way to read the operands.
std::vector<GemmConfig> input_variants() {
    std::vector<GemmConfig> variants = {{.a = DType::kFP32, .b = DType::kFP32}};
    for (const bool first : {false, true}) {
        variants.push_back({.b = DType::kE2M1, .b_packed_scales = first});
        for (const bool second : {false, true}) {
            const DType a = first ? DType::kE5M2 : DType::kE4M3;
            const DType b = second ? DType::kE5M2 : DType::kE4M3;
            for (const bool has_gaps : {false, true}) {
                variants.push_back({.a = a, .b = b, .has_gaps = has_gaps});
                variants.push_back({.a = a, .b = b, .b_row_scales = true, .has_gaps = has_gaps});
            }
            for (const DType type : {DType::kBF16, DType::kFP16}) {
                variants.push_back({.a = type, .b = type, .a_transposed = first, .b_transposed = second});
            }
        }
    }
    return variants;
}

std::vector<Kernel> helpers(bool serving_only, bool for_hopper) {
    std::vector<Kernel> kernels = {ProbeConfig{}};
    for (const int bytes : {1, 2, 4}) {
        kernels.emplace_back(RepackConfig{.element_bytes = bytes});
        kernels.emplace_back(RepackConfig{.element_bytes = bytes, .transposes = true});
    }
    if (!serving_only) {
        kernels.emplace_back(KTableConfig{.has_maps = false});
    }
    if (!serving_only && for_hopper) {
        kernels.emplace_back(KTableConfig{});
    }
    return kernels;
}

std::vector<Kernel> catalogue(bool serving_only) {
    std::vector<Kernel> kernels = helpers(serving_only, true);
    for (const PortableConfig& config : portable_gemms(false)) {
        if (!serving_only && config.scaled()) {
            kernels.emplace_back(config);
        }
    }
    for (const IndexerConfig& config : indexer_catalogue(serving_only)) {
        kernels.emplace_back(config);
    }
    for (GemmConfig variant : input_variants()) {
        for (const DType output : {DType::kBF16, DType::kFP16, DType::kFP32}) {
            for (const Schedule schedule : {Schedule::kDense, Schedule::kRowGroups, Schedule::kKGroups,
                                            Schedule::kBatch, Schedule::kSymmetric, Schedule::kSummed}) {
                for (const Store store : {Store::kVectors, Store::kElements}) {
                    variant.d = output;
                    variant.schedule = schedule;
                    variant.store = store;
                    if (serving_only ? is_for_serving(variant) : exists(variant)) {
                        add_tilings(kernels, variant);
                    }
                }
            }
        }
    }
    return kernels;
}

}  // namespace

std::vector<Tiling> tilings_for(const GemmConfig& variant) {
    std::vector<Tiling> tilings;
    for (Tiling tiling : list_for(variant)) {
        // Only the copy engine's stores are worth deferring, and an empty group along K has no main loop to hide them.
        tiling.overlaps_epilogue &= variant.store == Store::kVectors && variant.schedule != Schedule::kKGroups;
        tiling.overlaps_epilogue &=
            variant.scaled() || bytes_of(variant.d) == 2;  // a plain one is held in half the registers
        tiling.rotated &= tiling.overlaps_epilogue;
        const bool whole_boxes = (!variant.a_transposed || tiling.m() % kMmaRows == 0) &&
                                 (!variant.b_transposed || tiling.n() % kMmaRows == 0);
        const bool fits_gaps = !variant.has_gaps || variant.store == Store::kElements || tiling.n() % kGapColumns == 0;
        const bool fits_registers = tiling.m() * tiling.n() <= most_accumulators(variant);
        const bool fits_scales = tiling.dequant_warpgroups == 0 || variant.b_packed_scales;
        if (whole_boxes && fits_gaps && fits_scales && fits_registers &&
            std::ranges::find(tilings, tiling) == tilings.end()) {
            tilings.push_back(tiling);
        }
    }
    return tilings;
}

std::vector<Kernel> serving_catalogue() {
    return catalogue(true);
}

std::vector<Kernel> portable_catalogue(bool serving_only) {
    std::vector<Kernel> kernels = helpers(serving_only, false);
    for (const PortableConfig& config : portable_gemms(serving_only)) {
        kernels.emplace_back(config);
    }
    return kernels;
}

std::vector<Kernel> whole_catalogue() {
    return catalogue(false);
}

}  // namespace gemmsmith::plan
