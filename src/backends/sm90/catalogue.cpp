// The finite set of Hopper GEMM kernels that plans are made of.
#include <algorithm>
#include <span>

#include "backends/sm90/plan.h"
#include "backends/sm90/step_plan.h"
#include "backends/sm90/tilings.h"

namespace gemmsmith::sm90 {
namespace {

std::span<const Tiling> list_for(const GemmConfig& variant) {
    if (variant.has_prologue()) {
        return {variant.has_slots() ? &kSlotTiling : &kPrologueTiling, 1};
    }
    if (variant.schedule == Schedule::kSymmetric) {
        return kSymmetricTilings;
    }
    if (variant.schedule == Schedule::kSummed) {
        return kSummedTilings;
    }
    if (variant.has_step_scales() || variant.guarded) {
        return step_tilings(variant);
    }
    if (variant.fp4()) {
        return kFp4Tilings;
    }
    const bool dense = variant.has_known_tiles();
    if (!variant.scaled()) {
        return dense ? std::span<const Tiling>(kPlainTilings) : kPlainGroupTilings;
    }
    if (variant.b_row_scales()) {
        return kRowScaledTilings;
    }
    return dense ? std::span<const Tiling>(kScaledTilings) : kScaledGroupTilings;
}

// The largest FP8 and FP4 tiles have no register to spare, and would spill with a costlier epilogue.
int most_accumulators(const GemmConfig& variant) {
    if (variant.b_row_scales() && (variant.store != Store::kVectors || variant.schedule == Schedule::kRowGroups)) {
        return 256 * 96;
    }
    return variant.fp4() && variant.epilogue.d == DType::kFP32 ? 256 * 112 : 256 * 256;
}

// An activation makes tilings with two MMA subtiles spill, or have register bank conflicts, unless their epilogue is
// pipelined and so takes one subtile at a time, with no c and no column scale. The largest unscaled tiles spill too.
bool has_registers_for_activation(GemmConfig variant, const Tiling& tiling) {
    variant.tiling = tiling;
    if (variant.epilogue.activation == Activation::kNone) {
        return true;
    }
    if (!variant.scaled()) {
        return tiling.m() * tiling.n() <= 128 * (variant.d_bytes() == 2 ? 256 : 176);
    }
    return tiling.subtiles() == 1 ||
           (variant.pipelines_epilogue() && !variant.loads_c_by_tma() && !variant.has_column_scale());
}

// Stream-K is a kernel of its own, so only the plainest GEMMs have it.
bool can_stream_k(const GemmConfig& variant) {
    return variant.schedule == Schedule::kDense && variant.store == Store::kVectors && variant.d_bytes() == 2 &&
           variant.epilogue == EpilogueConfig{.d = variant.epilogue.d} && !variant.has_column_scale();
}

// The plain mainloop holds a deferred tile beside the accumulator. With 256 columns, adding c as well would spill, and
// so it would in the largest tile of three warpgroups.
bool has_registers_for_c(const GemmConfig& variant, const Tiling& tiling) {
    return variant.scaled() || !variant.loads_c_by_tma() || (tiling.n() < 256 && tiling.m() * tiling.n() < 192 * 192);
}

bool is_for_serving(const GemmConfig& variant) {
    const bool vectors = variant.store == Store::kVectors;
    const bool row_groups = variant.schedule == Schedule::kRowGroups;
    const bool dense_or_row_groups = variant.schedule == Schedule::kDense || row_groups;
    if (variant.loads_c_by_tma()) {
        return variant == GemmConfig{.store = Store::kVectorsWithC};
    }
    if (variant.epilogue != EpilogueConfig{} || variant.has_column_scale() || variant.a_transposed ||
        variant.b_transposed || variant.guarded) {
        return false;
    }
    if (variant.has_prologue()) {
        return variant.prologue != PrologueKind::kQuantizeFP16;
    }
    if (variant.has_step_scales()) {
        return dense_or_row_groups && vectors && variant.b == kStepBlocks;
    }
    if (variant.fp4()) {
        return dense_or_row_groups && vectors && variant.b.has_packed_scales();
    }
    const DType type = variant.a.element;
    if ((type != DType::kE4M3 && type != DType::kBF16) || variant.b.element != type) {
        return false;
    }
    // Experts have a scale for each row where a tensor-parallel shard cuts their blocks.
    if (variant.b_row_scales()) {
        return row_groups && vectors;
    }
    return dense_or_row_groups || (variant.schedule == Schedule::kBatch && vectors);
}

// Whether some call takes these operands with this schedule.
bool exists(const GemmConfig& variant) {
    if (variant.guarded && variant.schedule != Schedule::kDense) {
        return false;
    }
    if (variant.loads_c_by_tma()) {
        return variant.schedule == Schedule::kDense && variant.d_bytes() == 2 && !variant.fp4() &&
               !variant.epilogue.has_gaps;
    }
    if (variant.has_column_scale() && variant.schedule == Schedule::kKGroups) {
        return false;
    }
    if (variant.fp4() || variant.has_step_scales()) {
        return variant.schedule == Schedule::kDense || variant.schedule == Schedule::kRowGroups;
    }
    if (variant.epilogue.has_gaps) {
        return variant.schedule == Schedule::kDense;
    }
    if (variant.schedule == Schedule::kSymmetric) {
        return !variant.scaled() && variant.a_transposed == variant.b_transposed;
    }
    return variant.schedule == Schedule::kSummed ? !variant.scaled()
                                                 : variant.has_known_tiles() || variant.a.element != DType::kFP32;
}

// Every way to read the operands, and FP8 with gaps in d.
std::vector<GemmConfig> input_variants() {
    std::vector<GemmConfig> variants = {{.a = {DType::kFP32}, .b = {DType::kFP32}}};
    for (const OperandFormat& b : kStepWeights) {
        variants.push_back({.a = kStepRows, .b = b});
        if (b.has_row_scales()) {
            variants.push_back({.a = kStepRows, .b = b, .guarded = true});
        }
    }
    variants.push_back({.a = {DType::kBF16}, .b = {DType::kBF16}, .guarded = true});
    for (const bool first : {false, true}) {
        variants.push_back({.b = kMxFp4.with_scale(first ? ScaleType::kUE8M0 : ScaleType::kFP32)});
        for (const bool second : {false, true}) {
            const OperandFormat a = kFp8Rows.with_element(first ? DType::kE5M2 : DType::kE4M3);
            for (const bool has_gaps : {false, true}) {
                for (const OperandFormat& b : {kFp8Blocks, kFp8Rows, kFp8Channels}) {
                    variants.push_back({.a = a,
                                        .b = b.with_element(second ? DType::kE5M2 : DType::kE4M3),
                                        .epilogue = {.has_gaps = has_gaps}});
                }
            }
            for (const DType type : {DType::kBF16, DType::kFP16}) {
                variants.push_back({.a = {type}, .b = {type}, .a_transposed = first, .b_transposed = second});
            }
        }
    }
    return variants;
}

// The GEMMs of linear, mlp and moe with few rows.
std::vector<GemmConfig> prologue_variants() {
    std::vector<GemmConfig> variants;
    for (const OperandFormat& b : {kFp8Blocks, kFp8Channels}) {
        const auto add = [&](PrologueKind prologue, DType d, Schedule schedule) {
            for (const Store store : {Store::kVectors, Store::kElements}) {
                variants.push_back(
                    {.b = b, .prologue = prologue, .epilogue = {d}, .store = store, .schedule = schedule});
            }
        };
        for (const DType d : {DType::kBF16, DType::kFP16, DType::kFP32}) {
            for (const auto prologue :
                 {PrologueKind::kQuantizeBF16, PrologueKind::kQuantizeFP16, PrologueKind::kGate}) {
                add(prologue, d, Schedule::kDense);
            }
        }
        add(PrologueKind::kQuantizeBF16, DType::kBF16, Schedule::kSlots);
        add(PrologueKind::kGate, DType::kBF16, Schedule::kSummedSlots);
        add(PrologueKind::kGate, DType::kFP32, Schedule::kSummedSlots);
    }
    return variants;
}

}  // namespace

std::vector<Tiling> tilings_for(const GemmConfig& variant) {
    std::vector<Tiling> tilings;
    for (Tiling tiling : list_for(variant)) {
        // Only TMA stores are worth overlapping, and an empty group along K has no mainloop to hide them.
        tiling.overlaps_epilogue &= variant.stores_vectors() && variant.schedule != Schedule::kKGroups;
        // The plain mainloop holds the previous tile as 16-bit pairs, in half as many registers as the accumulator.
        tiling.overlaps_epilogue &= variant.scaled() || variant.d_bytes() == 2;
        tiling.rotated &= tiling.overlaps_epilogue;
        const bool whole_boxes = (!variant.a_transposed || tiling.m() % kMmaRows == 0) &&
                                 (!variant.b_transposed || tiling.n() % kMmaRows == 0);
        const bool fits_gaps =
            !variant.epilogue.has_gaps || variant.store == Store::kElements || tiling.n() % kGapColumns == 0;
        const bool fits_registers = tiling.m() * tiling.n() <= most_accumulators(variant) &&
                                    has_registers_for_activation(variant, tiling) &&
                                    has_registers_for_c(variant, tiling);
        const bool fits_scales = tiling.dequant_warpgroups == 0 || variant.b.has_packed_scales();
        const bool fits_gate = !variant.swiglu() || (tiling.right_parts == 2 && tiling.n() == kSwigluTileColumns &&
                                                     !variant.has_column_scale());
        // Taller tiles gather only with a gate, whose tile is wide enough to give the gathering warps time.
        const bool fits_gather =
            !variant.a_gathered || variant.swiglu() || (!tiling.swap_ab() && tiling.m() == kMmaRows);
        const bool fits_stream_k = !tiling.streams_k || can_stream_k(variant);
        if (whole_boxes && fits_gather && fits_stream_k && fits_gaps && fits_gate && fits_scales && fits_registers &&
            std::ranges::find(tilings, tiling) == tilings.end()) {
            tilings.push_back(tiling);
        }
    }
    return tilings;
}

std::vector<GemmConfig> gemm_kernels(bool serving_only) {
    std::vector<GemmConfig> kernels;
    const auto add = [&](GemmConfig variant) {
        for (const Tiling& tiling : tilings_for(variant)) {
            variant.tiling = tiling;
            if (variant.canonical() == variant) {
                kernels.push_back(variant);
            }
        }
    };
    const auto add_with_each_activation = [&](GemmConfig variant) {
        for (const Activation activation : kActivations) {
            variant.epilogue.activation = activation;
            add(variant);
        }
    };
    for (const Schedule schedule : {Schedule::kDense, Schedule::kRowGroups}) {
        add({.epilogue = {.gate = Gate::kSwiglu}, .schedule = schedule});
    }
    add({.schedule = Schedule::kRowGroups, .a_gathered = true});
    add({.epilogue = {.gate = Gate::kSwiglu}, .schedule = Schedule::kRowGroups, .a_gathered = true});
    if (!serving_only) {
        add({.b = kFp8Channels, .schedule = Schedule::kRowGroups, .a_gathered = true});
    }
    for (const GemmConfig& variant : prologue_variants()) {
        if (!serving_only || is_for_serving(variant)) {
            add(variant);
        }
        if (!serving_only && !variant.has_slots() && variant.prologue != PrologueKind::kGate) {
            add_with_each_activation(variant);
        }
    }
    for (GemmConfig variant : input_variants()) {
        for (const DType output : {DType::kBF16, DType::kFP16, DType::kFP32}) {
            for (const Schedule schedule : {Schedule::kDense, Schedule::kRowGroups, Schedule::kKGroups,
                                            Schedule::kBatch, Schedule::kSymmetric, Schedule::kSummed}) {
                for (const Store store : {Store::kVectors, Store::kElements, Store::kVectorsWithC}) {
                    variant.epilogue.d = output;
                    variant.schedule = schedule;
                    variant.store = store;
                    if (serving_only ? is_for_serving(variant) : exists(variant)) {
                        add(variant);
                        if (!serving_only && schedule == Schedule::kDense && !variant.epilogue.has_gaps) {
                            add_with_each_activation(variant);
                        }
                    }
                }
            }
        }
    }
    return kernels;
}

}  // namespace gemmsmith::sm90
