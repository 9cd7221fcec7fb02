#include "plan/catalogue.h"

#include <array>

namespace gemmsmith::plan {
namespace {

constexpr Family kSkinny = Family::kSkinny;

constexpr std::array kTilings = {
    Tiling{.family = kSkinny, .width = 8, .partials = 2, .unroll = 2, .blocks_per_sm = 2},
    Tiling{.family = kSkinny, .width = 16, .partials = 2, .unroll = 2, .blocks_per_sm = 2},
    Tiling{.family = kSkinny, .width = 64, .partials = 2, .unroll = 2, .blocks_per_sm = 2},
    Tiling{.warpgroups = 2, .width = 128, .partials = 2, .unroll = 2},
    Tiling{.warpgroups = 2, .left_parts = 2, .width = 128, .defers_store = true},
};

void add_gemms(std::vector<Kernel>& kernels, DType output) {
    for (const Store store : {Store::kVectors, Store::kElements}) {
        for (const Tiling& tiling : tilings_for({.d = output, .store = store})) {
            kernels.emplace_back(GemmConfig{.tiling = tiling, .d = output, .store = store});
        }
    }
}

}  // namespace

std::vector<Tiling> tilings_for(const Request& request) {
    if (request.b_row_scales) {
        return {Tiling{.warpgroups = 2, .right_parts = 3, .width = 64, .partials = 2, .left_in_registers = true}};
    }
    if (is_fp8(request.a)) {
        return {kTilings.begin(), kTilings.end()};
    }
    std::vector tilings = {Tiling{.family = kSkinny, .width = 64, .blocks_per_sm = 2},
                           Tiling{.warpgroups = 2, .width = 256}};
    if (request.a_access != Access::kTransposed) {
        tilings.push_back({.family = kSkinny, .width = 16, .blocks_per_sm = 2});
    }
    return tilings;
}

std::vector<Kernel> serving_catalogue() {
    std::vector<Kernel> kernels = {ProbeConfig{}, RepackConfig{}, RepackConfig{.transposes = true}};
    add_gemms(kernels, DType::kBF16);
    return kernels;
}

std::vector<Kernel> whole_catalogue() {
    std::vector<Kernel> kernels = serving_catalogue();
    add_gemms(kernels, DType::kFP16);
    add_gemms(kernels, DType::kFP32);
    return kernels;
}

}  // namespace gemmsmith::plan
