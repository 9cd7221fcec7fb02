// Which kernels exist for prepacked weights, and their source.
#include <array>

#include "backends/generic/gemm_params.h"
#include "backends/sm90/cubin_patch.h"
#include "backends/sm90/mma_source.h"
#include "backends/sm90/packed/plan.h"
#include "launch/entry_point.h"

namespace gemmsmith::sm90::packed {
namespace {

// The wgmma of one width, with its left operand in registers (see kernels/ptx/wgmma.cuh). Whether it adds to `d` is
// either a template argument or a last parameter.
std::string mma_of_width(int width) {
    const int count = width / 2;
    const auto statement = [&](const char* adds, const char* constraint) {
        std::string names;
        std::string outputs;
        for (int i = 0; i < count; ++i) {
            names += concat(i == 0 ? "%" : ", %", i);
            outputs += concat(i == 0 ? "\"" : ", \"", constraint, "\"(d[", i, "])");
        }
        return concat("asm volatile(\"{ .reg .pred p; setp.ne.b32 p, %", count + 5, ", 0; ",  //
                      "wgmma.mma_async.sync.aligned.m64n", width, "k32.f32.e4m3.e4m3 {", names, "}, {%", count, ", %",
                      count + 1, ", %", count + 2, ", %", count + 3, "}, %", count + 4, ", p, 1, 1; }\"\n",  //
                      "            : ", outputs, "\n",                                                       //
                      R"(            : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right), )", adds,
                      ");\n");
    };
    const std::string head =
        concat("    static DEVICE_INLINE void run(float (&d)[", count, "], const u32 (&left)[4], u64 right");
    return concat("template <>\nstruct Mma<", width, "> {\n    template <bool kAdds>\n", head, ") {\n",  //
                  "        if constexpr (kAdds) {\n        ", statement(R"("n"(1))", "+f"),              //
                  "        } else {\n        ", statement(R"("n"(0))", "=f"), "        }\n    }\n",      //
                  head, ", u32 adds) {\n        ", statement(R"("r"(adds))", "+f"), "    }\n};\n\n");
}

std::string mma_for(const Tiling& tiling) {
    if (tiling.is_wide()) {
        return mma_source({tiling.n(), DType::kE4M3, DType::kE4M3});
    }
    std::string text = "template <int kWidth>\nstruct Mma;\n\n";
    for (int width = tiling.width_step(); width <= tiling.width; width += tiling.width_step()) {
        text += mma_of_width(width);
    }
    return text;
}

std::string name_of(const Config& config) {
    constexpr std::array kSchedules = {"", "m_grouped_", "slot_", "summed_slot_"};
    constexpr std::array kStores = {"", "_elements", "_with_c"};
    return concat(kSchedules.at(static_cast<std::size_t>(config.schedule)), config.a_block == kMxScaleBlock ? "mx" : "",
                  "fp8_gemm_prepacked_fp4_", config.tiling.width, "x", config.tiling.n(), "_to_",
                  config.epilogue.is_gated() ? "swiglu" : launch::ptx_name(config.epilogue.d),
                  kStores.at(static_cast<std::size_t>(config.store)),
                  config.tiling.paired_ctas() > 1 ? "_in_pairs" : "", generic::name_suffix(config.epilogue.activation));
}

}  // namespace

std::vector<Tiling> tilings_for(const Config& kind) {
    constexpr Tiling kWide{256, 1, 2, 1};
    if (kind.has_slots()) {
        return {{8, 1, 1, 4}};
    }
    if (kind.epilogue.is_gated()) {
        return {{32, 2, 2, 1}, {64, 2, 2, 1}, {96, 2, 2, 1}};
    }
    // Small CTAs for a dense GEMM, which needs many to fill the SMs.
    std::vector<Tiling> tilings = {{8, 1, 1, 4}, {16, 1, 1, 4}, {32, 1, 1, 4}};
    // A partial sum for each step takes the registers of a second subtile, or of a wider tile.
    const bool by_step = kind.a_block == kMxScaleBlock;
    if (kind.schedule == Schedule::kRowGroups) {
        tilings = {{16, 1, 1, 4}, {32, by_step ? 1 : 2, 2, 2}};
    }
    tilings.insert(tilings.end(), {{64, 1, 1, 2}, {64, 2, 2, 1}});
    // The largest tiles have no registers to spare, and would spill with the rarer epilogues.
    if (!by_step || kind.store != Store::kVectorsWithC) {
        tilings.push_back(kWide);
    }
    if (!by_step && kind.store == Store::kVectors && kind.epilogue == EpilogueConfig{}) {
        tilings.insert(tilings.end(), {{96, 2, 2, 1}, {256, 1, 2, 1, Multicast::kA}});
    }
    return tilings;
}

// None counts as a serving kernel, as none for plain FP4 does.
std::vector<Config> gemm_kernels(bool serving_only) {
    std::vector<Config> kernels;
    if (serving_only) {
        return kernels;
    }
    const auto add = [&](Config kind) {
        for (const Tiling& tiling : tilings_for(kind)) {
            kind.tiling = tiling;
            kernels.push_back(kind);
        }
    };
    for (const DType d : {DType::kBF16, DType::kFP16, DType::kFP32}) {
        for (const Store store : {Store::kVectors, Store::kElements, Store::kVectorsWithC}) {
            const bool has_c = store == Store::kVectorsWithC;
            if (has_c && d == DType::kFP32) {
                continue;
            }
            for (const int a_block : {kScaleBlock, kMxScaleBlock}) {
                add({.a_block = a_block, .epilogue = {.d = d}, .store = store});
                if (!has_c) {
                    add({.schedule = Schedule::kRowGroups, .a_block = a_block, .epilogue = {.d = d}, .store = store});
                }
            }
            for (const Activation activation : kActivations) {
                add({.epilogue = {.d = d, .activation = activation}, .store = store});
            }
        }
    }
    add({.epilogue = {.gate = Gate::kSwiglu}});
    add({.schedule = Schedule::kRowGroups, .epilogue = {.gate = Gate::kSwiglu}});
    add({.schedule = Schedule::kRowGroups, .epilogue = {.gate = Gate::kInterleavedSwiglu}});
    add({.schedule = Schedule::kSlots, .store = Store::kElements});
    add({.schedule = Schedule::kSummedSlots, .store = Store::kElements});
    add({.schedule = Schedule::kSummedSlots, .epilogue = {.d = DType::kFP32}, .store = Store::kElements});
    return kernels;
}

jit::KernelSource source_of(const Config& config) {
    const std::string function = config.has_slots() ? "slot_gemm" : (config.tiling.is_wide() ? "wide_gemm" : "gemm");
    const int yield_period = config.tiling.is_wide() ? 8 : 0;  // on an H200 it gains 1%, and nothing in the others
    return launch::write_source({.name = name_of(config),
                                 .header = concat("kernels/sm90/packed/", function, ".cuh"),
                                 .definitions = launch::define_config(config) + mma_for(config.tiling),
                                 .function = concat("sm90::packed::", function, "<kConfig, Mma>"),
                                 .params = config.has_slots() ? "sm90::packed::SlotParams" : "sm90::packed::GemmParams",
                                 .threads = config.threads(),
                                 .ctas_per_sm = config.tiling.max_ctas_per_sm,
                                 .has_dynamic_shared_memory = true,
                                 .entry_registers = config.has_slots() ? 0 : config.tiling.registers().entry,
                                 .patch = yield_patch(yield_period)});
}

}  // namespace gemmsmith::sm90::packed
